"""One client's work does not stop another's."""

import numpy as np
import pytest

import outboard
from outboard_server.policy.fair_queue import MAX_DEPTH
from servers import Server, eventually

ENDLESS = """
    import jax, jax.numpy as jnp
    kept = jnp.ones(6 << 20).block_until_ready()
    body = lambda x: jnp.tanh(x @ x)
    spin = jax.jit(lambda x: jax.lax.while_loop(lambda x: x[0, 0] < 5, body, x))
    counted = jax.jit(lambda x: jax.lax.fori_loop(0, 2**31 - 1, lambda _, x: body(x), x))
    increment, x = jax.jit(lambda x: x + 1), jnp.ones(({size}, {size}))
    for _ in range(10):  # so that the server knows the increment to be brief
        increment(spin(x * 9).block_until_ready()).block_until_ready()
    x = {loop}(x)
    for _ in range(100):  # more than XLA lets all sessions together have under way
        x = increment(x)
    x.block_until_ready()
"""


@pytest.mark.parametrize(
    ("size", "loop"),
    [(2, "spin"), (200, "spin"), (200, "counted")],
    ids=["in-the-stream-thread", "in-xla's-threads", "counted"],
)
def test_an_endless_program_stops_nobody_and_can_be_evicted(tmp_path, size, loop):
    with (
        Server(tmp_path, "--device-memory", "40MiB") as server,
        server.start(ENDLESS.format(size=size, loop=loop), OUTBOARD_NAME="endless") as process,
    ):
        (stuck,) = eventually(
            lambda: [
                each for each in server.status().sessions if each.executions > 33 and each.queued
            ]
        )
        with outboard.connect(server.address) as s:
            large = s.tensor(np.ones((2500, 2500), np.float32))  # needs the stuck one's memory
            assert s.run("Sum", large).numpy() == 2500**2
        before = server.session(stuck.id).device_seconds
        eventually(lambda: server.session(stuck.id).device_seconds > before + 0.2)
        server.evict(stuck.id)
        assert process.wait(30) == 1
        eventually(lambda: not server.status().sessions)
        # The arrays of the programs that were under way stay, and still count.
        assert 1 <= server.status().bytes_in_use / (4 * size**2) <= 2 * MAX_DEPTH


def test_a_long_queue_is_overtaken_and_its_time_is_its_own(server):
    code = """
        import jax, jax.numpy as jnp
        step, x = jax.jit(lambda x: jnp.tanh(x @ x)), jnp.ones((600, 600))
        for _ in range(1_000_000):
            x = step(x)
    """
    with server.start(code, OUTBOARD_NAME="busy"), outboard.connect(server.address) as s:

        def busy():
            return next((each for each in server.status().sessions if each.name == "busy"), None)

        x = s.tensor(np.float32(0))
        (x + 1).wait()
        eventually(lambda: busy() and busy().executions > 20)
        for _ in range(30):
            (x := x + 1).wait()
        assert x.numpy() == 30
        assert busy().device_seconds > server.session(s.id).device_seconds
