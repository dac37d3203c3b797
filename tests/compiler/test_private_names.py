"""The server's uses of JAX's private names stand in one module, and grpcio's in another."""

import ast
import operator
import re
from pathlib import Path

import grpc
import jax
import pytest
from grpc import _server

import outboard_server
from outboard_proto.errors import Unimplemented
from outboard_server.xla import private

# What the server calls on the objects that those names give it.
MEMBERS = {
    "jaxlib._jax:Client": """compile_and_load serialize_executable deserialize_executable
        get_default_layout make_python_callback_from_host_send_and_recv platform_version""",
    "jaxlib._jax:LoadedExecutable": """execute_sharded hlo_modules fingerprint local_devices
        cost_analysis get_output_memory_kinds get_compiled_memory_stats""",
    "jaxlib._jax:ExecuteResults": """consume_token consume_with_handlers
        disassemble_into_single_device_arrays""",
    "jaxlib._jax:CompileOptions": """ParseFromString SerializeAsString device_assignment
        env_option_overrides executable_build_options""",
    "jaxlib.xla_client:HloSharding": "from_proto to_proto replicate",
}
PUBLIC_JAXLIB = re.compile(r"jaxlib\.mlir\.(ir|passmanager|dialects\.\w+)")
# Underscore names that belong to other libraries
NOT_JAXS = {"_exit", "_replace", "_asdict", "_fields", "_rpc_event"}


def test_this_jax_has_every_private_name(monkeypatch):
    monkeypatch.setattr(private, "moved", private.moved.copy())
    for owner, members in MEMBERS.items():
        for member in members.split():
            private._find(f"{owner}.{member}")
    assert not private.moved, f"jax {jax.__version__} has moved {private.moved}: see xla/private.py"


def test_this_grpcio_has_every_private_name():
    names = [
        "_cython.cygrpc.SendMessageOperation",
        "_cython.cygrpc.ReceiveMessageOperation.message",
        "_cython.cygrpc.Call.start_server_batch",
        "_cython.cygrpc.RequestCallEvent.call",
        "_cython.cygrpc.BatchOperationEvent.batch_operations",
    ]
    moved = []
    for name in names:
        try:
            operator.attrgetter(name)(grpc)
        except AttributeError:
            moved.append(name)
    if not hasattr(_server._Context(None, None, None), "_rpc_event"):
        moved.append("_server._Context._rpc_event")
    assert not moved, f"grpcio {grpc.__version__} has moved {moved}: see grpc_connection.py"


def test_only_one_module_of_the_server_uses_grpcios():
    files = Path(outboard_server.__file__).parent.rglob("*.py")
    users = [path.name for path in files if re.search(r"grpc\._|_rpc_event", path.read_text())]
    assert users == ["grpc_connection.py"]


def test_a_moved_name_is_named_when_it_is_used(monkeypatch):
    monkeypatch.setattr(private, "moved", [])
    function = private._find("jaxlib._jax:gone")
    member = private._attribute("jaxlib.gone:Array", "_layout")
    assert private.moved == ["jaxlib._jax:gone", "jaxlib.gone:Array._layout"]
    with pytest.raises(Unimplemented, match=r"needs jaxlib\._jax:gone"):
        function(1)
    with pytest.raises(Unimplemented, match=r"needs jaxlib\.gone:Array\._layout"):
        member.create(1)


def private_names(source, our_own):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (start + alias.name for alias in node.names):
                if re.match(r"jax\b.*\._|jax\.lib\b|jaxlib\b", name):
                    yield from [] if PUBLIC_JAXLIB.fullmatch(name) else [name]
            continue
        match node:
            case ast.Attribute(attr=name):
                pass
            case ast.Call(ast.Name("getattr" | "hasattr"), [_, ast.Constant(str(name)), *_]):
                pass
            case _:
                continue
        if re.match("_[^_]", name) and name not in our_own | NOT_JAXS:
            yield name


def test_no_other_module_of_the_server_uses_one():
    files = set(Path(outboard_server.__file__).parent.rglob("*.py")) - {Path(private.__file__)}
    sources = {path: path.read_text() for path in files}
    defined = r"(?m)(?:(?:self|cls)\.|def |class |^ *)(_\w+)"
    our_own = {name for source in sources.values() for name in re.findall(defined, source)}
    found = [(path, name) for path in sources for name in private_names(sources[path], our_own)]
    assert not found, "move these into xla/private.py"


@pytest.mark.parametrize(
    "source",
    [
        "import jaxlib",
        "from jaxlib import xla_client",
        "from jax._src import lib",
        "from jax import _src",
        "jax._src.core",
        "array._pjrt_layout",
        "getattr(client, '_raw_platform')",
    ],
)
def test_the_search_finds_each_kind_of_use(source):
    assert list(private_names(source, set()))
