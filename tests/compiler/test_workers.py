"""A Compiler and its worker processes, driven directly."""

import contextlib
import functools
import os
import signal
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest

from compiler.programs import PAIR, custom_call, module, nested_branches, nested_calls, plus
from outboard_proto import errors
from outboard_proto.v1.programs_pb2 import Partitioned
from outboard_server.access.rights import Token
from outboard_server.compiler import Compiler, machine, worker_pool
from outboard_server.compiler.cache import ExecutableCache
from outboard_server.settings import Settings
from outboard_server.xla.backend import Backend
from outboard_server.xla.options import options_for, read_options
from servers import REPOSITORY, eventually, run_python, search_path

GUEST = Token("guest")
SLOW = 160  # branches within each other


class Driver:
    def __init__(self, folder):
        self.backend = Backend(jax.devices("cpu")[0].client)
        before = psutil.Process().children()
        settings = Settings(None, folder, compile_memory=300 << 20)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OUTBOARD_TOKEN", "secret")
            self.compiler = Compiler(self.backend, settings)
        self._others = set(before)
        self.options = read_options(b"", self.backend)

    def compile(self, text, **keywords):
        return self.compiler.compile(text.encode(), self.options, **keywords)

    def run(self, executable):
        x = self.backend.put(np.float32([1, 2]), executable.input_types[0])
        return np.asarray(executable.run([x])[0]).tolist()

    def works(self, number, **keywords):
        return self.run(self.compile(plus(number), **keywords)[0]) == [1 + number, 2 + number]

    def forget(self):
        """As after a restart."""
        self.compiler._disk.flush(60)
        self.compiler.cache = ExecutableCache()

    @contextlib.contextmanager
    def counting(self, compilations=0, memory_hits=0, disk_hits=0):
        def counts():
            compiler = self.compiler
            return np.array([compiler.compilations, compiler.memory_hits, compiler.disk_hits])

        before = counts()
        yield
        assert (counts() - before).tolist() == [compilations, memory_hits, disk_hits]

    def fork_server(self):
        (process,) = set(psutil.Process().children()) - self._others
        return process

    def workers(self):
        return self.fork_server().children()


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    driver = Driver(tmp_path_factory.mktemp("compiler"))
    with contextlib.closing(driver.compiler):
        assert driver.works(0)
        yield driver


@pytest.fixture
def threads():
    with ThreadPoolExecutor(64) as pool:
        yield pool


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("function", "is_open"),
    [
        (lambda x: jax.lax.fori_loop(0, 40, lambda _, x: x * x, x), False),
        (lambda x: jax.random.uniform(jax.random.key(x.astype(int))), False),
        (lambda x: jax.lax.fori_loop(0, x.astype(int), lambda _, x: x * x, x), True),
        (lambda x: jax.lax.cond(x > 0, jax.lax.sin, jax.lax.cos, x), True),
    ],
    ids=["counted loop", "random", "open loop", "branch"],
)
def test_only_control_flow_that_depends_on_inputs_counts(driver, function, is_open):
    executable, _ = driver.compile(jax.jit(function).lower(1.0).as_text())
    assert executable.has_control_flow == is_open


def test_hits_are_counted_and_an_executable_from_disk_is_the_same(driver):
    text = nested_branches(2).replace(f"%x: {PAIR}", f"%x: {PAIR} {{tf.aliasing_output = 0 : i32}}")
    with driver.counting(compilations=1, memory_hits=2):
        first, optimized = driver.compile(text)
        assert driver.compile(text)[0] is driver.compile("\n" + text)[0] is first
    driver.forget()
    with driver.counting(disk_hits=1):
        second, again = driver.compile(text)
    assert (second.description, again) == (first.description, optimized)
    assert (second.has_control_flow, second.donated) == (True, [0])
    assert second.description.memory_stats.values["alias_size_in_bytes"].integer == 8


def test_options_devices_and_flags_are_part_of_the_key(driver, monkeypatch):
    variants = [(0, {}), (1, {}), (0, {"xla_cpu_enable_fast_math": True})]
    with driver.counting(compilations=3):
        for device, overrides in variants:
            driver.compiler.compile(
                plus(1).encode(), options_for(device, overrides, driver.backend)
            )
    seen = {machine.fingerprint(driver.backend, ffi) for ffi in ([], [], ["kernels"])}
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_max_isa=AVX")
    seen.add(machine.fingerprint(driver.backend, []))
    monkeypatch.setattr(machine, "JAXLIB_BUILD", "0.99")
    seen.add(machine.fingerprint(driver.backend, []))
    assert len(seen) == 4


def test_file_names_stay_with_their_sender(driver):
    mine, theirs = (plus(2, f'loc("/home/{name}/model.py":1:1)') for name in ("ann", "bob"))
    assert b"/home/ann" in driver.compile(mine)[1]
    for _ in ("memory", "disk"):
        with driver.counting(**{f"{_}_hits": 1}):
            assert b"/home/" not in driver.compile(theirs, token=GUEST)[1]
        driver.forget()


def test_raw_kernels_need_their_permission_even_when_cached(driver):
    dead = f"%k = stablehlo.custom_call @tpu_custom_call(%x) : ({PAIR}) -> {PAIR}"
    text = module(f"{dead}\nreturn %x : {PAIR}")
    for prepare in (lambda: None, lambda: driver.compile(text), driver.forget):
        prepare()
        for spelling in (text, "\n" + text):
            with pytest.raises(errors.PermissionDenied, match=r"tpu_custom_call.*--allow kernels"):
                driver.compile(spelling, token=GUEST)


@pytest.mark.parametrize(
    ("target", "message"), [("mosaic_gpu_v2", "--allow kernels"), ("mine", "'mine' is not among")]
)
def test_what_a_partition_rule_returns_is_checked_too(driver, target, message):
    def ask(question):
        answer = Partitioned(operands=[b""], result=b"")  # all replicated
        return answer, custom_call(target).encode()

    text = custom_call("CustomSPMDPartitioning", 'backend_config = "key"')
    two = driver.options.message
    two.executable_build_options.MergeFrom(
        type(two.executable_build_options)(num_partitions=2, use_spmd_partitioning=True)
    )
    two.executable_build_options.ClearField("device_assignment")
    options = read_options(two.SerializeToString(), driver.backend)
    with pytest.raises(errors.Error, match=message):
        driver.compiler.compile(text.encode(), options, ask=ask, token=GUEST)
    assert driver.works(3)


def test_a_compile_past_the_memory_limit_fails_alone(driver):
    with pytest.raises(errors.ResourceExhausted, match=r"300\.0 MiB.*--compile-memory"):
        driver.compile(nested_calls(40, width=2))
    assert driver.works(4)


def test_a_hung_worker_is_ended_at_the_time_limit(driver, monkeypatch):
    assert driver.works(5)
    hung = driver.compiler._workers._idle[-1]
    monkeypatch.setattr(hung, "_seconds", 0.2)
    os.kill(hung.pid, signal.SIGSTOP)
    with pytest.raises(errors.DeadlineExceeded, match=r"0.2 seconds.*--compile-timeout"):
        driver.compile(plus(6))
    assert not psutil.pid_exists(hung.pid)
    assert driver.works(6)


def test_one_sessions_many_compiles_hold_up_no_other_and_stop_with_it(driver, threads, monkeypatch):
    monkeypatch.setattr(driver.compiler._workers._slots, "_cores", 3)
    monkeypatch.setattr(worker_pool, "IDLE_SECONDS", 0.1)
    gone = Future()
    compile = functools.partial(driver.compile, session=1, cancelled=gone)
    with driver.counting(compilations=1):
        try:
            slow = [threads.submit(compile, nested_branches(SLOW, n)) for n in range(40)]
            eventually(lambda: len(driver.compiler._underway) == 3)
            assert driver.works(7, session=2)
            assert not any(each.done() for each in slow)
            assert len(driver.workers()) == 4
        finally:
            gone.set_result(None)
        assert {type(each.exception()) for each in slow} == {errors.Cancelled}
    assert len(driver.workers()) == 1


@contextlib.contextmanager
def holding_builds(driver, monkeypatch):
    """Compiles stop just before XLA, until the block ends. Yields a count of their callers."""
    build, released = driver.compiler._build, Future()

    def callers():
        return sum(len(each.cancellations) for each in driver.compiler._underway.copy().values())

    monkeypatch.setattr(driver.compiler, "_build", lambda it: released.result() or build(it))
    try:
        yield callers
    finally:
        released.set_result(None)


def test_a_compile_goes_on_for_another_caller_when_the_first_has_gone(driver, threads, monkeypatch):
    text, gone = nested_branches(80), Future()
    with driver.counting(compilations=1, memory_hits=1):
        with holding_builds(driver, monkeypatch) as callers:
            first = threads.submit(driver.compile, text, cancelled=gone)
            eventually(lambda: callers() == 1)
            second = threads.submit(driver.compile, text)
            eventually(lambda: callers() == 2)
            gone.set_result(None)
        assert second.result()[0] is first.result()[0]


def test_a_caller_who_waits_for_anothers_compile_can_leave(driver, threads, monkeypatch):
    gone = Future()
    with holding_builds(driver, monkeypatch) as callers:
        first = threads.submit(driver.works, 10)
        eventually(lambda: callers() == 1)
        second = threads.submit(driver.works, 10, cancelled=gone)
        eventually(lambda: callers() == 2)
        gone.set_result(None)
        assert isinstance(second.exception(), errors.Cancelled)
    assert first.result()


def test_a_caller_who_waits_for_a_slot_can_leave(driver, threads, monkeypatch):
    slots, gone = driver.compiler._workers._slots, Future()
    monkeypatch.setattr(slots, "_total", 0)
    waiting = threads.submit(driver.works, 11, cancelled=gone)
    eventually(lambda: slots._waiting)
    gone.set_result(None)
    assert isinstance(waiting.exception(), errors.Cancelled)
    assert not slots._waiting


def test_extra_workers_go_when_idle_and_the_rest_use_no_cpu(driver, monkeypatch):
    monkeypatch.setattr(worker_pool, "IDLE_SECONDS", 0.2)
    pool = driver.compiler._workers
    with contextlib.ExitStack() as stack:
        for session in range(4):
            stack.enter_context(pool.lend(worker_pool.SlotRequest("owner", session), Future()))
        assert len(driver.workers()) == 4
    eventually(lambda: len(driver.workers()) == worker_pool.KEPT_WARM)
    for process in (driver.fork_server(), *driver.workers()):
        eventually(lambda: process.status() == psutil.STATUS_SLEEPING)  # noqa: B023
        assert "OUTBOARD_TOKEN" not in process.environ()


def test_killed_workers_and_a_killed_fork_server_are_replaced(driver, threads):
    slow = threads.submit(driver.compile, nested_branches(SLOW))
    eventually(lambda: driver.compiler._underway)
    workers = driver.workers()
    driver.fork_server().kill()
    with pytest.raises(errors.Aborted, match="was killed"):
        slow.result()
    eventually(lambda: all(map(has_ended, workers)))
    assert driver.works(8)


def test_on_an_accelerator_a_worker_checks_and_the_server_compiles(driver, monkeypatch):
    monkeypatch.setattr(driver.compiler, "_builds_in_workers", False)
    with pytest.raises(errors.Internal, match="crashed"):
        driver.compile(nested_branches(20_000))
    with driver.counting(compilations=1, disk_hits=1):
        assert driver.works(9)
        driver.forget()
        assert driver.works(9)


def test_the_fork_server_and_its_workers_die_with_a_killed_server(tmp_path):
    code = f"""
        import os, pathlib, psutil
        from compiler.programs import plus
        from outboard_server.compiler import Compiler, start_fork_server
        from outboard_server.settings import Settings
        from outboard_server.xla.backend import open_backend
        from outboard_server.xla.options import read_options
        start_fork_server()
        backend = open_backend("cpu", 2)
        compiler = Compiler(backend, Settings(None, pathlib.Path({str(tmp_path)!r})))
        options = read_options(b"", backend)
        compiler.compile(plus(1).encode(), options)
        fork_server, worker = psutil.Process().children(recursive=True)
        is_fork = fork_server.cmdline() == psutil.Process().cmdline()
        print(fork_server.pid, worker.pid, is_fork, flush=True)
        worker.suspend()
        os.kill(os.getpid(), 9)
    """
    result = run_python(code, PYTHONPATH=search_path(REPOSITORY / "tests"))
    *pids, is_fork = result.stdout.split()
    assert (result.returncode, is_fork) == (-9, "True"), result.stderr
    assert "Traceback" not in result.stderr and "Warning" not in result.stderr
    for pid in map(int, pids):
        with contextlib.suppress(psutil.NoSuchProcess):
            eventually(functools.partial(has_ended, psutil.Process(pid)))


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_the_pool_is_sized_by_what_a_container_may_use(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 5, 7})
    with contextlib.closing(worker_pool.WorkerPool(Settings(None, tmp_path), 0, 4 << 30)) as pool:
        assert (pool._memory, pool._slots._cores) == (2 << 30, 3)
