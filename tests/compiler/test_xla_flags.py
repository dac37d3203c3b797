"""Whose XLA_FLAGS count: the client's where it chose one, and else the operator's."""

import jax
import pytest

from outboard.plugin import xla_flags
from outboard_proto import errors
from outboard_proto.formats import xla_pb2
from outboard_server.xla import debug_options
from outboard_server.xla.allowed_options import DEBUG_FIELDS
from outboard_server.xla.backend import Backend
from outboard_server.xla.options import options_for, read_options
from servers import Server, run_python

OPERATOR = "--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer=FUSION"
LEVEL, LIST = "xla_gpu_autotune_level", "xla_gpu_enable_command_buffer"
EMPTIED = f"--{LEVEL}=2 --{LIST}="
DEFAULT_LEVEL = f"--{LEVEL}=4"


@pytest.fixture(scope="module")
def written():
    """What jaxlib serializes, by XLA_FLAGS."""
    return {
        flags: bytes.fromhex(
            run_python(debug_options.private.PRINT_DEFAULT_OPTIONS, XLA_FLAGS=flags).stdout
        )
        for flags in ("", OPERATOR, EMPTIED)
    }


@pytest.fixture
def merge(written, monkeypatch):
    def merge(operator, client, names=(), same_jaxlib=True):
        monkeypatch.setattr(debug_options, "server_defaults", lambda: written[operator])
        monkeypatch.setattr(debug_options, "_xla_defaults", lambda: debug_options._of(written[""]))
        request = written[client] + xla_pb2.CompileOptions(named_flags=names).SerializeToString()
        options = read_options(request, Backend(jax.devices("cpu")[0].client), same_jaxlib)
        assert not options.message.named_flags
        return chosen(options.serialized)

    return merge


def chosen(options):
    return [debug_options._of(options).get(DEBUG_FIELDS[name]) for name in (LEVEL, LIST)]


@pytest.mark.parametrize("same_jaxlib", [True, False])
def test_a_clients_defaults_leave_the_operators_flags(merge, written, same_jaxlib):
    assert merge(OPERATOR, "", same_jaxlib=same_jaxlib) == chosen(written[OPERATOR])
    assert merge(EMPTIED, "", same_jaxlib=same_jaxlib) == chosen(written[EMPTIED])


@pytest.mark.parametrize("operator", ["", OPERATOR])
def test_a_client_that_names_no_flags_can_change_them_and_empty_a_list(merge, written, operator):
    assert merge(operator, EMPTIED) == [chosen(written[EMPTIED])[0], None]


@pytest.mark.parametrize("same_jaxlib", [True, False])
def test_a_named_flag_counts_whatever_its_value(merge, written, same_jaxlib):
    for client in ("", EMPTIED):
        assert merge(OPERATOR, client, [LEVEL, LIST], same_jaxlib) == chosen(written[client])


def test_flags_may_lie_in_a_file(tmp_path, monkeypatch):
    (tmp_path / "flags").write_text(f"{DEFAULT_LEVEL}\n--xla_dump_to=a--xla_b")
    monkeypatch.setenv("XLA_FLAGS", str(tmp_path / "flags"))
    names = xla_pb2.CompileOptions.FromString(xla_flags._names.__wrapped__()).named_flags
    assert names == ["xla_dump_to", LEVEL]


def test_the_operators_flag_decides_a_result_until_a_client_names_it(tmp_path):
    code = """
        import jax, numpy as np, outboard
        print(jax.jit(lambda x, y: x + y - y)(np.float32(1), np.float32(1e10)))
    """
    flag = "--xla_cpu_enable_fast_math"  # with which nothing is rounded away
    # A client could not disable that pass, but the operator can.
    operator = {"XLA_FLAGS": f"{flag}=true --xla_disable_hlo_passes=gather_expander"}
    with Server(tmp_path, platform="cpu", env=operator) as server:
        ops = "with outboard.connect() as s: print((s.tensor(np.float32(1)) + 1).numpy())"
        assert server.run(code + f"    {ops}") == "1.0\n2.0\n"
        assert server.run(code, XLA_FLAGS=f"{flag}=false") == "0.0\n"


def test_the_servers_cuda_folder_is_named(monkeypatch):
    monkeypatch.setattr(debug_options.private, "cuda_path", "/the/servers/cuda")
    assert b"/the/servers/cuda" in debug_options.server_defaults.__wrapped__()


@pytest.mark.parametrize(
    "name", ["xla_gpu_enable_dus_accumulator_zero_init_elimination", "xla_tpu_skip_zero_init"]
)
def test_no_option_leaves_memory_unwritten(name):
    backend = Backend(jax.devices("cpu")[0].client)
    backend.platform = "tpu"
    with pytest.raises(errors.InvalidArgument, match="not among those that the server allows"):
        options_for(0, {name: True}, backend)
