"""Forked workers read the arrays that they are sent or inherit. One client runs every case."""

import pytest

from servers import REPOSITORY, search_path

PROGRAM = """
import concurrent.futures, multiprocessing, os, pickle, sys, threading, traceback
import jax, jax.numpy as jnp, numpy as np, pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding, PartitionSpec as P
from outboard.plugin import backend, forks
from servers import eventually

fork = multiprocessing.get_context("fork")
step = jax.jit(lambda x: x + 1, donate_argnums=0)
MATRIX = np.arange(16, dtype="f4").reshape(4, 4)
inherited = {}

def start(function, *arguments):
    go = fork.Event()
    child = fork.Process(target=lambda *xs: go.wait() and function(*xs), args=arguments)
    child.start()
    def finish():
        go.set()
        child.join()
        assert child.exitcode == 0
    return finish

def assert_equal(array, expected):
    np.testing.assert_array_equal(array.block_until_ready(), expected)

def echo(tree):
    return tree, np.asarray(tree["matrix"]).sum()

def pickled():
    tree = {"matrix": jnp.asarray(MATRIX), "weak": jnp.asarray(2.0), "key": jax.random.key(5)}
    tree |= {"half": jnp.ones(3, jnp.bfloat16), "empty": jnp.ones((0, 2))}
    for pool in (fork.Pool(2), concurrent.futures.ProcessPoolExecutor(2, fork)):
        with pool:
            for back, total in pool.map(echo, [tree] * 3):
                assert total == 120 and back["weak"].weak_type
                assert all(jnp.array_equal(back[name], tree[name]) for name in tree)

def read(name):
    return np.asarray(inherited[name])

def inherited_by_a_pool():
    x = jax.device_put(MATRIX, jax.devices()[0])
    rows = NamedSharding(jax.make_mesh((4,), ("a",)), P("a"))
    inherited.update(plain=x, sharded=jax.device_put(x, rows), half=x.astype(jnp.bfloat16))
    inherited["by columns"] = jax.device_put(x, Format(Layout((1, 0)), x.sharding))
    with fork.Pool(2) as pool:
        for array in pool.map(read, list(inherited)):
            np.testing.assert_array_equal(array, MATRIX)

def inherited_by_a_grandchild():
    x = jnp.asarray(MATRIX) + 1
    start(lambda: start(assert_equal, x, MATRIX + 1)())()

def freed_by_the_parent():
    held = [jnp.asarray(MATRIX) + number for number in range(3)]
    finish = start(lambda: [assert_equal(x, MATRIX + n) for n, x in enumerate(held)])
    held[0].delete()
    assert_equal(step(held[1]), MATRIX + 2)
    held.clear()
    finish()

def too_large_to_save():
    count = forks.SAVED_BYTES // 4 + 1
    lost = [jnp.ones(count)]
    def work(argument):
        assert np.asarray(argument).all()
        with pytest.raises(RuntimeError, match="deleted or donated.*before the fork"):
            np.asarray(lost[0])
    finish = start(work, jnp.ones(count))
    lost.clear()
    finish()

def still_being_computed():
    go = threading.Event()
    x = jax.jit(lambda x: jax.pure_callback(lambda v: go.wait() and v, x, x))(MATRIX)
    x.copy_to_host_async()
    assert not x.is_ready()
    finish = start(lambda: (jax.effects_barrier(), assert_equal(x, MATRIX)))
    go.set()
    finish()
    assert_equal(x, MATRIX)

def failed():
    x = jax.jit(lambda x: jax.pure_callback(lambda _: 1 / 0, x, x))(MATRIX)
    def work():
        with pytest.raises(RuntimeError, match="division by zero"):
            np.asarray(x)
    start(work)()
    work()

def computing():
    with fork.Pool(1) as pool, pytest.raises(Exception, match=r"forked process.*np.asarray"):
        pool.map(abs, [jnp.ones(3)])

def parent_gone():
    x, (reader, writer) = jnp.ones(2) + 1, fork.Pipe()
    def orphan(parent):
        eventually(lambda: os.getppid() != parent)
        with pytest.raises(RuntimeError, match="its parent, which is gone"):
            np.asarray(x)
        writer.send("told")
    def leave():
        fork.Process(target=orphan, args=[os.getpid()]).start()
        os._exit(0)
    start(leave)()
    writer.close()
    assert reader.recv() == "told"

def nothing_is_left():
    inherited.clear()
    eventually(lambda: "outboard-fork" not in [each.name for each in threading.enumerate()])
    eventually(lambda: jax.devices()[0].memory_stats()["bytes_in_use"] < 1000)
    assert_equal(step(jnp.zeros(2)), 1)

for line in sys.stdin:
    try:
        globals()[line.strip()]()
        print("passed")
    except BaseException:
        print(repr(traceback.format_exc()))
"""


@pytest.fixture(scope="module")
def client(four_device_server):
    path = search_path(REPOSITORY / "tests")
    with four_device_server.start(PROGRAM, PYTHONPATH=path) as process:
        yield process
        process.communicate()
        assert process.returncode == 0


@pytest.mark.parametrize(
    "case",
    [
        *("pickled", "inherited_by_a_pool", "inherited_by_a_grandchild", "freed_by_the_parent"),
        *("too_large_to_save", "still_being_computed", "failed", "computing", "parent_gone"),
        "nothing_is_left",
    ],
)
def test_a_forked_worker(client, case):
    print(case, file=client.stdin, flush=True)
    assert client.stdout.readline() == "passed\n"
