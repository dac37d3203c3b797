"""Several programs on one server."""

import time

import jax
import numpy as np

from outboard.wire.window import COMMAND_BYTES, WINDOW_BYTES
from processes import device_process
from servers import eventually

STEP = """
import jax, numpy as np
{padding}
def model(x):
    return x * {factor} + 1
compiled = jax.jit(model).lower(np.float32(0)).compile()
print(compiled(np.float32(3)), "<string>" in compiled.as_text())
"""


def test_identical_programs_compile_once_wherever_their_source_lies(own_server):
    assert own_server.run(STEP.format(padding="", factor=2)) == "7.0 True\n"
    assert own_server.status().compilations == 1
    # The second client does not get to see the first one's file names.
    assert own_server.run(STEP.format(padding="\n\n", factor=2)) == "7.0 False\n"
    assert own_server.status().compilations == 1
    assert own_server.run(STEP.format(padding="", factor=5)) == "16.0 True\n"
    status = own_server.status()
    assert (status.compilations, status.executions) == (2, 3)


def test_clients_keep_their_own_arrays_and_any_exit_frees_them(own_server):
    code = """
        import jax, numpy as np
        x = jax.device_put(np.full(1000, int(input()), np.int32)).block_until_ready()
        input("holding\\n")
        print(int(x.sum()))
    """
    with own_server.start(code, OUTBOARD_NAME="a") as a, own_server.start(code) as b:
        for client, value in ((a, 1), (b, 2)):
            print(value, file=client.stdin, flush=True)
            assert client.stdout.readline() == "holding\n"
        status = own_server.status()
        assert status.bytes_in_use == 8000
        assert "a" in [session.name for session in status.sessions]
        a.kill()
        eventually(lambda: own_server.status().bytes_in_use == 4000)
        assert b.communicate("\n")[0] == "2000\n"
    eventually(lambda: not own_server.status().sessions)
    assert own_server.status().bytes_in_use == 0


def test_device_time_counts_work_and_neither_idleness_nor_others_work(remote, server):
    def seconds():
        return server.session(remote.welcome.session_id).device_seconds

    def work():
        """The seconds that it added, and the longest that it can have taken."""
        before, began = seconds(), time.monotonic()
        loop(x).block_until_ready()
        eventually(lambda: before < seconds() == seconds())
        return seconds() - before, time.monotonic() - began

    x = jax.device_put(np.ones((256, 256), np.float32))
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: jax.numpy.sin(x @ x), x))
    work()
    idle_from = seconds()
    server.run(STEP.format(padding="", factor=3))
    assert seconds() == idle_from
    added, at_most = work()
    assert 0 < added <= at_most


def test_a_long_compile_holds_up_no_other_client(four_remote, four_device_server):
    """The partitioner calls back from inside the compile, which lasts until the other is done."""
    printed = []

    def meanwhile(_):
        printed.append(four_device_server.run(STEP.format(padding="", factor=7919)))

    mesh = jax.sharding.Mesh(jax.devices(), "a")
    x = jax.device_put(np.arange(8), jax.NamedSharding(mesh, jax.P("a")))
    program = jax.jit(lambda x: jax.debug.inspect_array_sharding(x * 2, callback=meanwhile))
    lowered = program.lower(x)
    assert not printed
    lowered.compile()
    assert printed == ["23758.0 True\n"]


def test_dispatch_does_not_wait_for_the_server_but_is_bounded(own_server):
    code = """
        import jax, numpy as np
        from outboard.plugin import backend
        step = jax.jit(lambda x: x + 1)
        x = step(np.float32(0)).block_until_ready()
        step(x).block_until_ready()
        window = backend.server.client.stream.window
        def run_ahead(work, count):
            def report(limit=None):
                del window._wait_for_room
                print(len(done), flush=True)
                if limit:
                    window._wait_for_room(limit)
            input("ready\\n")
            done, window._wait_for_room = [], report
            for _ in range(count):
                done.append(work())
            if "_wait_for_room" in vars(window):
                report()
            print(np.asarray(done[-1]).max())
        run_ahead(lambda: step(x), 10_000)
        run_ahead(lambda: jax.device_put(np.full(1 << 20, 7, np.uint8)), 200)
    """
    limits = [(WINDOW_BYTES // COMMAND_BYTES, "2.0"), (WINDOW_BYTES >> 20, "7")]
    with own_server.start(code) as client:
        for limit, result in limits:
            assert client.stdout.readline() == "ready\n"
            device_process(own_server).suspend()
            try:
                print(file=client.stdin, flush=True)
                assert limit * 0.8 < int(client.stdout.readline()) < limit * 1.05
            finally:
                device_process(own_server).resume()
            assert client.stdout.readline().strip() == result
