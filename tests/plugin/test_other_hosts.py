"""The plugin under a PJRT host that is not JAX, and the operator's FFI handlers."""

import subprocess

import jax
import pytest

from servers import OUTBOARD, Server, run_command, search_path

PYPJRT = '''
import sys, numpy as np, pypjrt
from outboard.plugin import library_path

PROGRAM = """
func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<4xf32> {
  %product = stablehlo.multiply %a, %b : tensor<4xf32>
  return %product : tensor<4xf32>
}
"""
FLOAT32 = 11
with pypjrt.Client.create(library_path()) as client, client.devices() as devices:
    x = client.buffer_from_host(np.arange(4, dtype=np.float32), FLOAT32, [4], devices[0])
    (square,) = client.compile(PROGRAM)(x, x)
    square.to_host(result := np.empty(4, np.float32))
print(result.tolist(), "jax" in sys.modules)
'''

HANDLER = """
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;

static ffi::Error Triple(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
  for (size_t i = 0; i < x.element_count(); ++i) y->typed_data()[i] = 3 * x.typed_data()[i];
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    triple, Triple, ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
"""


def test_pypjrt_runs_a_program_without_jax(server):
    assert server.run(PYPJRT) == "[0.0, 1.0, 4.0, 9.0] False\n"


def test_the_server_loads_ffi_handlers_from_libraries_and_modules(tmp_path):
    library = tmp_path / "triple.so"
    compiler = ["c++", "-std=c++17", "-w", "-shared", "-fPIC", f"-I{jax.ffi.include_dir()}"]
    try:
        subprocess.run(
            [*compiler, "-xc++", "-", "-o", library], input=HANDLER, text=True, check=True
        )
    except FileNotFoundError:
        pytest.skip("needs a C++ compiler")
    (tmp_path / "my_kernels.py").write_text(
        f"import ctypes, jax\nhandler = ctypes.CDLL({str(library)!r}).triple\n"
        "jax.ffi.register_ffi_target('by_module', jax.ffi.pycapsule(handler))"
    )
    code = """
        import jax
        x = jax.numpy.arange(3.0)
        print(jax.ffi.ffi_call("by_module", x)(jax.ffi.ffi_call("by_symbol", x)(x)).tolist())
    """
    flags = ["--ffi", f"by_symbol={library}:triple", "--ffi", "my_kernels"]
    with Server(
        tmp_path, *flags, platform="cpu", env={"PYTHONPATH": search_path(tmp_path)}
    ) as server:
        assert server.run(code) == "[0.0, 9.0, 18.0]\n"


def test_an_ffi_library_that_cannot_be_loaded_stops_the_server(tmp_path):
    flags = ["--listen", "127.0.0.1:0", "--platform", "cpu", "--ffi", "x=missing.so:y"]
    result = run_command(*OUTBOARD, "serve", *flags, XDG_STATE_HOME=tmp_path)
    assert result.returncode == 1
    assert "cannot load --ffi x=missing.so:y" in result.stderr
