"""Save sharded arrays in the background, and restore them with another sharding."""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

mesh = Mesh(jax.devices(), "x")
rows, columns = (
    NamedSharding(mesh, spec) for spec in (PartitionSpec("x"), PartitionSpec(None, "x"))
)
weights = jax.device_put(jax.random.normal(jax.random.key(0), (4, 6)), rows)
state = {"weights": weights, "half": weights.astype(jnp.bfloat16)}
wanted = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=columns), state)

with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(Path(folder) / "step", state)
    checkpointer.wait_until_finished()
    restored = checkpointer.restore(Path(folder) / "step", wanted)
for name, array in sorted(restored.items()):
    print(name, array.sharding == columns, (array * 2).tolist())
