"""The client's uses of JAX's and grpcio's private names stand in one module each, and are there."""

import ast
import importlib.metadata
import re
from pathlib import Path

import pytest

import outboard
import outboard_proto
from outboard.plugin import jax_internals
from outboard.wire import grpc_internals
from outboard.wire.grpc_internals import cygrpc, grpc
from outboard_proto.errors import Unimplemented

# What `Duplex` calls on the objects that cygrpc gives it.
GRPC_MEMBERS = """Channel.segregated_call SegregatedCall.next_event SegregatedCall.operate
    SegregatedCall.cancel BatchOperationEvent.tag BatchOperationEvent.batch_operations
    ReceiveMessageOperation.message ReceiveInitialMetadataOperation.initial_metadata
    ReceiveStatusOnClientOperation.code ReceiveStatusOnClientOperation.details
    ReceiveStatusOnClientOperation.trailing_metadata"""
# Underscore names of the standard library's
NOT_THEIRS = {"_exit", "_replace", "_asdict", "_fields", "_make", "_getframe", "_msg_callback"}
NOT_THEIRS |= {"_args", "_kwargs"}
DOCUMENTED_ARGUMENTS = """default_authority enable_channelz enable_http_proxy enable_retries
    http2.bdp_probe http2.lookahead_bytes http2.max_frame_size http2.max_pings_without_data
    keepalive_time_ms keepalive_timeout_ms max_receive_message_length ssl_target_name_override
    use_local_subchannel_pool"""


def lacking(names):
    def is_there(name):
        try:
            name.get()
        except Unimplemented:
            return False
        return True

    return [name.path for name in names if not is_there(name)]


def test_this_jax_has_every_private_name():
    moved, version = lacking(jax_internals.NAMES), importlib.metadata.version("jax")
    assert not moved, f"jax {version} has moved {moved}: see plugin/jax_internals.py"


def test_a_moved_name_is_named_when_it_is_called_or_patched(monkeypatch):
    monkeypatch.setattr(jax_internals, "NAMES", [])
    for path in ("jax._src.pjit:gone", "jax._src.gone:name", "jax._src.pjit:Gone.member"):
        name = jax_internals.Name(path)
        for use in (name, name.set, name.wrap, name.set_everywhere):
            with pytest.raises(Unimplemented, match=f"needs {path}, which this JAX lacks"):
                use(print)


def test_this_grpcio_has_every_private_name(monkeypatch):
    monkeypatch.setattr(jax_internals, "NAMES", [])
    source = Path(grpc_internals.__file__).read_text()
    members = [*re.findall(r"cygrpc\.([\w.]+)", source), *GRPC_MEMBERS.split()]
    moved = lacking(jax_internals.Name(f"{cygrpc.__name__}:{each}") for each in members)
    with grpc.insecure_channel("unix:/nonexistent") as channel:  # which connects only for a call
        if not isinstance(getattr(channel, "_channel", None), cygrpc.Channel):
            moved.append("grpc.Channel._channel")
    library = Path(cygrpc.__file__).read_bytes()
    words = re.findall(r'"(grpc\.[\w.]+)"', source)
    words += [word.lstrip("-") for pair in grpc_internals.ENVIRONMENT.items() for word in pair]
    moved += [word for word in words if word.encode() not in library]
    assert not moved, f"grpcio {grpc.__version__} has moved {moved}: see wire/grpc_internals.py"


def private_names(source, our_own=frozenset()):
    documented = {f"grpc.{name}" for name in [*DOCUMENTED_ARGUMENTS.split(), "health.v1.Health"]}
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(aliases):
                names = [alias.name for alias in aliases]
            case ast.ImportFrom(module, aliases):
                names = [f"{module}.{alias.name}" for alias in aliases]
            case ast.Constant(str(name)):
                names = [name]
            case ast.Attribute(ast.Name("jaxlib"), name) if name != "__version__":
                names = [f"jaxlib.{name}"]
            case ast.Attribute(attr=name) | ast.Call(
                ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]
            ):
                names = [f"jax.{name}"] if name not in our_own | NOT_THEIRS else []
            case _:
                continue
        for name in set(names) - documented:
            if re.fullmatch(r"(jax(\.\w+)*\.(_[^_]|lib\b)|jaxlib\.|grpc\.)[\w.:]*", name):
                yield name


def test_no_other_module_of_the_client_uses_one():
    roots = (Path(package.__file__).parent for package in (outboard, outboard_proto))
    files = {path for root in roots for path in root.rglob("*.py") if "_pb2" not in path.name}
    files -= {Path(jax_internals.__file__), Path(grpc_internals.__file__)}
    sources = {path: path.read_text() for path in files}
    defined = r"(?m)(?:(?:self|cls)\.|def |class |^ *)(_\w+)"
    our_own = {name for source in sources.values() for name in re.findall(defined, source)}
    found = [(path, name) for path in sources for name in private_names(sources[path], our_own)]
    assert not found, "move these into jax_internals.py or grpc_internals.py"


@pytest.mark.parametrize(
    "source",
    [
        "from jaxlib import xla_client",
        "jaxlib.xla_client",
        "from jax._src import lib",
        "from jax import _src",
        "sys.modules['jax._src.config']",
        "array._pjrt_layout",
        "setattr(module, '_backends', {})",
        "from grpc._cython import cygrpc",
        "options = [('grpc.http2.ping_timeout_ms', 1)]",
    ],
)
def test_the_search_finds_each_kind_of_use(source):
    assert list(private_names(source))
