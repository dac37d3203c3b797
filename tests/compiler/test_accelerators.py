"""What a server does only for a GPU or TPU, as far as the CPU can show it."""

import contextlib
import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax._src import cloud_tpu_init, tpu_custom_call
from jaxlib import gpu_solver, xla_client

from compiler.programs import custom_call, plus
from outboard.embedded import EmbeddedServer
from outboard.plugin import libtpu
from outboard_proto.v1.devices_pb2 import Platform
from outboard_server.compiler import Compiler, compilation
from outboard_server.settings import Settings
from outboard_server.xla import autotuning, executables
from outboard_server.xla import backend as backends
from outboard_server.xla.options import read_options
from servers import environment, search_path


@pytest.fixture
def open_backend(monkeypatch):
    """Opens one in this process, and returns the options that a GPU's client would get."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(backends.private, "set_tracebacks_enabled", lambda _: None)

    def open_backend(is_embedded=False, **variables):
        os.environ.update(variables)
        backends.open_backend("cpu", None, is_embedded)
        options = xla_client.generate_pjrt_gpu_plugin_options()
        return options.get("preallocate", True), options["memory_fraction"]

    return open_backend


def test_the_hybrid_kernels_get_their_lapack(open_backend, monkeypatch):
    calls = []
    hybrid = types.SimpleNamespace(initialize=lambda: calls.append("initialize"))
    monkeypatch.setattr(gpu_solver, "_cuhybrid", hybrid)
    open_backend()
    assert calls == ["initialize"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, (True, 0.92)),
        ({"is_embedded": True}, (True, 0.75)),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, (False, 0.92)),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"}, (True, 0.3)),
        ({"XLA_CLIENT_MEM_FRACTION": "0.4", "is_embedded": True}, (True, 0.4)),
    ],
)
def test_a_gpus_memory_is_preallocated_unless_the_operator_says(open_backend, arguments, expected):
    assert open_backend(**arguments) == expected


@pytest.mark.parametrize(("preallocate", "limit"), [("true", 20), ("false", 70)])
def test_the_limit_is_the_pool_that_the_allocator_got(monkeypatch, preallocate, limit):
    backend, stats = backends.Backend(jax.devices("cpu")[0].client), {"bytes_limit": 70}
    backend.platform = "cuda"
    backend.devices[0] = types.SimpleNamespace(memory_stats=stats.copy)
    first_array = types.SimpleNamespace(block_until_ready=lambda: stats.update(pool_bytes=20))
    monkeypatch.setattr(jax, "device_put", lambda *_: first_array)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", preallocate)
    assert backend.memory_stats(0)["bytes_limit"] == limit


def test_a_compile_skips_autotuning_while_a_callback_is_slow(tmp_path, monkeypatch):
    runs, products = autotuning.CallbackRuns(), []
    for user in (autotuning, executables):
        monkeypatch.setattr(user, "callback_runs", runs)
    monkeypatch.setattr(autotuning, "SLOW_SECONDS", 0)
    monkeypatch.setattr(autotuning, "MEMORY_SECONDS", 0)
    backend = backends.Backend(jax.devices("cpu")[0].client)
    options = read_options(b"", backend)
    called, answered = threading.Event(), threading.Event()

    def callback(index, site, arguments):
        called.set()
        answered.wait()
        return (arguments[0] * 2,)

    build = compilation.building.build

    def record(program, options, *others):
        level = options.message.env_option_overrides.get("xla_gpu_autotune_level")
        products.append(level and level.int_field)
        return build(program, options, *others)

    monkeypatch.setattr(compilation.building, "build", record)
    settings = Settings(None, tmp_path)
    with contextlib.closing(Compiler(backend, settings)) as on_cpu:
        config = "api_version = 4 : i32, backend_config = {index = 0 : ui64}"
        slow, _ = on_cpu.compile(
            custom_call("xla_ffi_python_cpu_callback", config).encode(), options
        )
    x = backend.put(np.float32([1, 2]), slow.input_types[0])
    backend.platform = "cuda"
    with contextlib.closing(Compiler(backend, settings)) as compiler, ThreadPoolExecutor() as pool:
        result = pool.submit(slow.run_with_callbacks, [x], callback)
        try:
            assert called.wait(60)
            untuned, _ = compiler.compile(plus(1).encode(), options)
        finally:
            answered.set()
        assert np.asarray(result.result()[0]).tolist() == [2, 4]
        assert np.asarray(untuned.run([x])[0]).tolist() == [2, 3]
    with contextlib.closing(Compiler(backend, settings)) as restarted:
        restarted.compile(plus(1).encode(), options)
    assert products == [0, None]


def test_only_slow_callbacks_count_and_they_count_between_runs_too(monkeypatch):
    clock = types.SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(autotuning, "time", clock)
    runs = autotuning.CallbackRuns()
    with runs.running():
        clock.now += autotuning.SLOW_SECONDS / 2
    assert not runs.are_slow()
    with runs.running():
        clock.now += autotuning.SLOW_SECONDS
        assert runs.are_slow()
    assert runs.are_slow()
    clock.now += autotuning.MEMORY_SECONDS
    assert not runs.are_slow()


@pytest.mark.skipif(libtpu._original is None, reason="this JAX reads the platform's version")
def test_mosaic_is_written_for_the_servers_libtpu():
    from jax._src.pallas.mosaic import lowering

    context = types.SimpleNamespace(
        is_forward_compat=lambda: False,
        module_context=types.SimpleNamespace(get_backend=lambda optional: object()),
    )
    try:
        libtpu.lower_for(Platform(name="tpu", libtpu_version="0.0.9.dev20260101"))
        assert lowering.is_libtpu_at_least("0.0.9")
        assert not lowering.is_libtpu_at_least("0.0.10")
        assert tpu_custom_call.get_ir_version(context) is not None  # which would mean the newest
        libtpu.lower_for(Platform(name="tpu"))
        assert lowering.is_libtpu_at_least("0.0.42")
        assert not lowering.is_libtpu_at_least("9.0.0")
    finally:
        libtpu.lower_for(Platform(name="cpu"))
    assert lowering.is_libtpu_at_least is cloud_tpu_init.is_libtpu_at_least is libtpu._original


def test_an_embedded_server_takes_the_share_of_one_program(tmp_path):
    (tmp_path / "spy.py").write_text(
        "import os, pathlib\n"
        "share = os.environ['XLA_PYTHON_CLIENT_MEM_FRACTION']\n"
        f"pathlib.Path({str(tmp_path)!r}, share).touch()\n"
    )
    variables = environment(PYTHONPATH=search_path(tmp_path))
    EmbeddedServer(["--platform", "cpu", "--ffi", "spy"], variables).stop()
    assert (tmp_path / "0.75").exists()
