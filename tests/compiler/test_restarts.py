"""A restarted server compiles nothing twice."""

import numpy as np

import outboard
from servers import Server, eventually

PROGRAMS = """
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import io_callback
{padding}
x = np.arange(16, dtype="f4").reshape(4, 4)
split = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "i"), jax.P("i"))
def loop(x):
    return jax.lax.fori_loop(0, 3, lambda _, x: jnp.sin(x @ x), x)
def ordered(x):
    return io_callback(np.negative, x, x, ordered=True) + 1
def noted(x):
    io_callback(lambda _: None, None, x, ordered=True)
    return -x
functions = [
    jax.jit(loop, donate_argnums=0),
    jax.jit(lambda x: jnp.linalg.inv(x + 50 * jnp.eye(4))),
    jax.jit(lambda x: x - x.sum(), in_shardings=split),
    jax.jit(ordered),
    jax.jit(noted, in_shardings=split),
]
for function in functions:
    compiled = function.lower(x).compile()
    print(np.asarray(compiled(x)).tobytes().hex(), compiled.memory_analysis())
    print(compiled.output_shardings, sorted(compiled.cost_analysis().items()))
print("<string>" in compiled.as_text())
"""


def work(server, padding=""):
    with outboard.connect(server.address) as s:
        x = s.tensor(np.float32([[1, 2], [3, 4]]))
        assert s.function(lambda a: a @ a, x)(x + x).numpy().tolist() == [[28, 40], [60, 88]]
    return server.run(PROGRAMS.format(padding=padding)).splitlines()


def test_both_front_ends_find_their_programs_unless_an_entry_is_damaged(tmp_path):
    def start():
        return Server(tmp_path, "--cpu-devices", 2, "--state-dir", tmp_path, platform="cpu")

    def entries():
        return sorted((tmp_path / "compile-cache").glob("*.compiled"))

    with start() as server:
        *results, sees_its_file = work(server)
        assert (server.status().compilations, sees_its_file) == (7, "True")
        eventually(lambda: len(entries()) == 7)
        server.process.kill()

    cut, flipped = sorted(entries(), key=lambda path: path.stat().st_mtime_ns)[:2]
    cut.write_bytes(cut.read_bytes()[:-1])
    flipped.write_bytes(flipped.read_bytes().replace(b"ELF", b"ELG").replace(b"main", b"mane"))
    with start() as server:
        # This client's source lies elsewhere, so it does not get to see the first one's.
        assert work(server, padding="\n\n") == [*results, "False"]
        assert server.status().compilations == 2
        assert "cache" not in server.log.read_text()
