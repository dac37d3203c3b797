"""Several programs on one server."""

import jax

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


def test_device_time_counts_work_and_not_idleness(remote, server):
    def seconds():
        return server.session(remote.welcome.session_id).device_seconds

    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: jax.numpy.sin(x @ x), x))
    x = jax.numpy.ones((256, 256)).block_until_ready()
    eventually(lambda: seconds() == seconds())
    before = seconds()
    loop(x).block_until_ready()
    eventually(lambda: before < seconds() == seconds())


def test_a_long_compile_holds_up_no_other_client(own_server):
    slow = """
        import jax, jax.numpy as jnp
        def chain(x):
            for index in range(1500):
                x = jnp.sort(jnp.sin(x) + index)
            return x
        lowered = jax.jit(chain).lower(jax.ShapeDtypeStruct((8,), "float32"))
        print("compiling")
        lowered.compile()
    """
    quick = """
        import jax, numpy as np
        jax.devices()
        input("ready\\n")
        print(sum(int(jax.jit(lambda x: x + n)(np.int32(1))) for n in range(5)))
    """
    with own_server.start(quick) as other:
        assert other.stdout.readline() == "ready\n"
        with own_server.start(slow) as compiler:
            assert compiler.stdout.readline() == "compiling\n"
            assert other.communicate("\n")[0] == "15\n"
            assert own_server.status().compilations == 5
            assert compiler.poll() is None


def test_dispatch_does_not_wait_for_the_server_but_is_bounded(own_server):
    code = """
        import itertools, threading, time, jax, numpy as np
        step = jax.jit(lambda x: x + 1)
        x = step(np.float32(0)).block_until_ready()
        step(x).block_until_ready()
        def run_ahead(work, count):
            input("ready\\n")
            done = []
            thread = threading.Thread(target=lambda: [done.append(work()) for _ in range(count)])
            thread.start()
            seen = 0
            while not done or seen < len(done):
                seen = len(done)
                time.sleep(0.5)
            print(seen)
            thread.join()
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
