"""Minimize the Rosenbrock function, with a line search and then with a scheduled AdamW."""

import jax
import jax.numpy as jnp
import optax


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def minimize(solver):
    @jax.jit
    def step(x, state):
        value, gradient = jax.value_and_grad(rosenbrock)(x)
        updates, state = solver.update(
            gradient, state, x, value=value, grad=gradient, value_fn=rosenbrock
        )
        return optax.apply_updates(x, updates), state

    x = jnp.zeros(6)
    state = solver.init(x)
    for _ in range(60):
        x, state = step(x, state)
    return x.tolist()


print(minimize(optax.lbfgs()))
print(minimize(optax.chain(optax.clip(1), optax.adamw(optax.cosine_decay_schedule(0.1, 60)))))
