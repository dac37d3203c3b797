"""Opening, sharing, interrupting and ending sessions."""

import gc
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import outboard
from servers import PLATFORM, REPOSITORY, Server, eventually, run_command, run_python


def test_an_embedded_server_and_a_client_that_never_imports_jax():
    result = run_python(
        """
        import sys, outboard
        outboard.GradientTape, outboard.connect
        assert "grpc" not in sys.modules
        s = outboard.connect()
        print(int(s.tensor(20) * 2 + 2), "jax" in sys.modules)
        s.run("Assert", False, message="left behind")
        """,
        OUTBOARD_PLATFORM=PLATFORM,
    )
    assert result.stdout == "42 False\n", result.stderr
    assert "left behind" in result.stderr


def test_a_forked_child_is_refused_and_harms_nothing(server):
    printed = server.run("""
        import os, sys, outboard
        with outboard.connect() as s:
            x = s.tensor(1)
            if not os.fork():
                try:
                    x + x
                except outboard.FailedPrecondition as error:
                    print("forked" in str(error))
                sys.exit()
            os.wait()
            print(int(x + x))
        """)
    assert printed == "True\n2\n"


def test_close_raises_what_nobody_saw_and_later_use_is_refused(s):
    x, never = s.tensor(1), s.pending("bool", [])
    s.run("Assert", x > 1, message="unseen")
    s.run("Assert", never)
    with pytest.raises(outboard.Error) as raised:
        s.close()
    assert "unseen" in " ".join([str(raised.value), *raised.value.__notes__])
    for use in (x.numpy, lambda: x + x, lambda: s.tensor(1), s.sync):
        with pytest.raises(outboard.FailedPrecondition, match="is closed"):
            use()


def test_a_forgotten_session_ends_after_its_last_tensor(server):
    x = outboard.connect(server.address).tensor(1) + 1
    id = x.session.id
    gc.collect()
    assert int(x) == 2
    del x
    gc.collect()
    eventually(lambda: server.session(id) is None)


def test_tensors_of_another_session_are_refused(s, other):
    mine, theirs = s.tensor(1), other.tensor(2)
    for mix in (lambda: mine + theirs, lambda: s.function(lambda: mine + theirs)):
        with pytest.raises(outboard.InvalidArgument, match="another session"):
            mix()


def test_threads_share_a_session_but_not_tapes_or_traces(s):
    def work(n):
        x = y = s.tensor(float(n))
        double = s.function(lambda a: a + a, x)
        with outboard.GradientTape() as tape:
            tape.watch(x)
            for _ in range(n):
                y = double(y)
        return float(tape.gradient(y, x))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == [2**n for n in range(12)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_interrupts_at_any_moment_leave_the_session_usable(s):
    class Interrupt(BaseException):
        pass

    def interrupt(*_):
        raise Interrupt

    w, x = s.variable(value=0), s.tensor(0)
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        for _ in range(40):
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)
                for _ in range(200):
                    x = s.run("Abs", x + 1)
                    w.assign(x)
                    x.numpy()
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            except Interrupt:
                pass
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    w.assign(x + 1)
    assert int(w) == int(x) + 1 > 1


def test_the_example_learns(server):
    script = REPOSITORY / "examples/train_with_ops.py"
    result = run_command(sys.executable, script, OUTBOARD_ADDRESS=server.address)
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1].rstrip("%")) > 90


def test_a_loop_that_never_fetches_cannot_pile_up_its_batches(tmp_path, request):
    server = Server(tmp_path, "--device-memory", "8MiB")  # so the window takes 8 batches
    request.addfinalizer(server.stop)
    s, batch = outboard.connect(server.address), np.ones((256, 256), "float32")
    total = s.variable(value=0.0)

    def step(x):
        for _ in range(20):
            x = s.run("Tanh", x @ x)
        total.assign_add(s.run("CheckNumerics", x[0, 0], message="slow"))

    train = s.function(step, batch)
    for _ in range(60):
        train(batch)
    assert server.session(s.id).bytes_in_use <= 10 * batch.nbytes
    assert float(total) == pytest.approx(60)
    s.close()


def test_a_forked_child_leaves_an_embedded_server_alone_and_exits_in_silence():
    code = """
        import os, sys, warnings, outboard
        warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
        s = outboard.connect()
        if not os.fork():
            sys.exit()
        os.wait()
        print(s.tensor(3).numpy())
        s.close()
    """
    result = run_python(code, PYTHONDEVMODE="1")
    assert (result.stdout, result.stderr) == ("3\n", "")
