"""Solve the Lotka-Volterra equations with adaptive steps, and differentiate the solution."""

import diffrax
import jax
import jax.numpy as jnp


def field(t, y, rate):
    return jnp.stack([rate * y[0] - 0.4 * y[0] * y[1], 0.1 * y[0] * y[1] - 0.4 * y[1]])


def solve(rate):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=0,
        t1=10,
        dt0=0.1,
        y0=jnp.array([10.0, 5.0]),
        args=rate,
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, 10, 5)),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
    ).ys


print(solve(1.1).tolist(), float(jax.grad(lambda rate: solve(rate).sum())(1.1)))
