"""Fit an MLP, and raise a run-time error from inside jit."""

import equinox as eqx
import jax
import jax.numpy as jnp

x = jnp.linspace(-2, 2, 64)[:, None]


@eqx.filter_jit(donate="all")
def step(model):
    loss, gradients = eqx.filter_value_and_grad(
        lambda model: jnp.mean((jax.vmap(model)(x) - jnp.sin(x)) ** 2)
    )(model)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients)), loss


model = eqx.nn.MLP(1, 1, 16, 2, key=jax.random.key(0))
for _ in range(50):
    model, loss = step(model)
print(float(loss))

checked = eqx.filter_jit(lambda value: eqx.error_if(value, value < 0, "it is negative"))
print(checked(jnp.float32(1)))
try:
    checked(jnp.float32(-1))
except eqx.EquinoxRuntimeError as error:
    print("it is negative" in str(error))
