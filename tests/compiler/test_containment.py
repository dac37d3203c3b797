"""Requests that would kill or abuse a process that ran them, beside a client that goes on."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import outboard
from compiler.programs import PAIR, custom_call, module, nested_branches, nested_calls, plus
from core.test_protocol import Client, options
from outboard_proto import errors
from outboard_proto.formats import xla_pb2
from outboard_proto.v1.outboard_pb2 import Command
from remote_jax import using
from servers import Server

FOUR = options(num_replicas=1, num_partitions=4, use_spmd_partitioning=True)
FFI = "api_version = 4 : i32"
TOKEN = "%t = stablehlo.create_token : !stablehlo.token"
numbers = itertools.count(1000)


@pytest.fixture(scope="module")
def bystander(four_device_server):
    client = Client(four_device_server)
    with contextlib.closing(client.stream):
        yield client, client.put(1, 2)


@pytest.fixture(autouse=True)
def bystander_goes_on(bystander):
    """It keeps its array, and gets a new program compiled."""
    yield
    (client, kept), number = bystander, next(numbers)
    result = client.make(execute={"executable": client.compile(plus(number)), "inputs": [kept]})
    assert client.get(result) == [1 + number, 2 + number]


@pytest.fixture
def client(four_device_server):
    client = Client(four_device_server)
    with contextlib.closing(client.stream):
        yield client


@pytest.fixture(scope="module")
def through_jax(four_device_server):
    with using(four_device_server):
        yield


def unused(*types):
    values = [f"%v{i} = stablehlo.iota dim = 0 : {type}" for i, type in enumerate(types)]
    return module("\n".join([*values, f"return %x : {PAIR}"]))


def all_reduce(groups, shape):
    return module(f"""
        %y = "stablehlo.all_reduce"(%x) ({{
        ^bb0(%a: tensor<f32>, %b: tensor<f32>):
          stablehlo.return %a : tensor<f32>
        }}) {{replica_groups = dense<{groups}> : tensor<{shape}xi64>, use_global_device_ids,
            channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>}} : ({PAIR}) -> {PAIR}
        return %y : {PAIR}""")


def recv(kind, is_host_transfer):
    return module(f"""{TOKEN}
        %y:2 = "stablehlo.recv"(%t) {{is_host_transfer = {is_host_transfer},
            channel_handle = #stablehlo.channel_handle<handle = 1, type = {kind}>}}
            : (!stablehlo.token) -> ({PAIR}, !stablehlo.token)
        return %y#0 : {PAIR}""")


def matrices(*shapes, dtype="f32"):
    return [f"tensor<{shape}x{dtype}>" for shape in shapes]


def parameter(attribute):
    return module(f"return %x : {PAIR}", f"%x: {PAIR} {{{attribute}}}")


def overriding(name, **value):
    request = xla_pb2.CompileOptions.FromString(options(num_replicas=1, num_partitions=1))
    request.env_option_overrides[name].MergeFrom(xla_pb2.OptionOverride(**value))
    return request.SerializeToString()


INFO = "tensor<i32>"
REFUSED = {
    "no device could hold": unused(f"tensor<{2**40}x{2**40}xf32>"),
    "makes a tensor<0x.*no device": unused(f"tensor<0x{2**40}x{2**40}xf32>"),
    r"2\^58 elements in all": unused(*[f"tensor<{2**56}xf32>"] * 5),
    "129 axes, past the limit of 128": unused(f"tensor<{'1x' * 129}f32>"),
    "nests tuples": module(f"return %x : {PAIR}", f"%x: {PAIR}, %t: {'tuple<' * 40}{'>' * 40}"),
    "bounded dynamic": module(
        f"return %x : {PAIR}", f"%x: {PAIR}, %d: tensor<?xf32, #stablehlo.bounds<2>>"
    ),
    "nests loops, branches and calls": nested_branches(161),
    "past the limit of 160": nested_calls(161),
    "calls itself": nested_calls(2, innermost=f"%y0 = call @f1(%x) : ({PAIR}) -> {PAIR}"),
    r"crashed.*\(Segmentation fault\)": nested_branches(20_000),  # as MLIR parses it
    r"crashed.*\(Abort.*Check failed": custom_call("TopK"),
    "Aliasing output": parameter("tf.aliasing_output = 9 : i32"),
    "out-of-bounds": parameter('mhlo.layout_mode = "{5}"'),
    "infeed uses a queue": module(f"""{TOKEN}
        %y:2 = "stablehlo.infeed"(%t) : (!stablehlo.token) -> ({PAIR}, !stablehlo.token)
        return %y#0 : {PAIR}"""),
    "outfeed uses a queue": module(f"""{TOKEN}
        %u = "stablehlo.outfeed"(%x, %t) : ({PAIR}, !stablehlo.token) -> !stablehlo.token
        return %x : {PAIR}"""),
    "only a TPU has a recv": recv(3, "true"),
    "no recv between CPU devices": recv(1, "false"),
    "'PadToStatic' is not among": custom_call("PadToStatic"),
    "'xla_python_cpu_callback' is not among": custom_call("xla_python_cpu_callback"),
    "'cusolver_getrf_ffi' is not among": custom_call("cusolver_getrf_ffi", FFI, dialect="mhlo"),
    "one `index` attribute": custom_call(
        "xla_ffi_python_cpu_callback", FFI + ", backend_config = {index = 99999999 : ui64}"
    ),
    "needs a backend_config": custom_call("InspectSharding"),
    "lapack_spotrf_ffi do not fit": custom_call(
        "lapack_spotrf_ffi", FFI, matrices("999x999"), [*matrices("2x2"), INFO]
    ),
    "lapack_sgeqrf_ffi do not fit": custom_call(
        "lapack_sgeqrf_ffi", FFI, matrices("9x5x4"), matrices("9x5x4", "4"), dialect="mhlo"
    ),
    "lapack_sgetrf_ffi do not fit": custom_call(
        "lapack_sgetrf_ffi", FFI, matrices("99x99"), [f"tuple<{PAIR}, tensor<2xi32>, {INFO}>"]
    ),
    "lapack_strsm_ffi do not fit": custom_call(
        "lapack_strsm_ffi",
        FFI + ", backend_config = {side = 76 : ui8}",
        matrices("2x2", "999x2"),
        matrices("999x2"),
    ),
    "lapack_sgesdd_ffi do not fit": custom_call(
        "lapack_sgesdd_ffi",
        FFI + ", backend_config = {mode = 65 : ui8}",
        matrices("999x2"),
        [*matrices("999x2", "2", "999x2", "2x2"), INFO],
    ),
}
REFUSED_ON_FOUR = {
    "for 2 devices, but .* 4": f"module attributes {{mhlo.num_partitions = 2}} {{{plus(1)}}}",
    "mesh of 6 devices": 'sdy.mesh @mesh = <["a"=2, "b"=3]>' + plus(1),
    "should have 4 devices but has 8": parameter('mhlo.sharding = "{devices=[8]<=[8]}"'),
    r"groups \[\[0, 1\]\], but must name exactly once": all_reduce([[0, 1]], "1x2"),
    "exactly once each of the ids from 0 to 3": all_reduce([[0, 1], [2, 3], [4, 5]], "3x2"),
    "must name only the ids from 0 to 3": module(f"""
        %y = "stablehlo.collective_permute"(%x) {{
            source_target_pairs = dense<[[0, 9]]> : tensor<1x2xi64>,
            channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>}} : ({PAIR}) -> {PAIR}
        return %y : {PAIR}"""),
}
REFUSED_OPTIONS = {
    "'xla_gpu_ptx_file' would read or write": overriding("xla_gpu_ptx_file", string_field="k"),
    "No such compile option: 'xla_disable_all_hlo_passes'": overriding(
        "xla_disable_all_hlo_passes", bool_field=True
    ),
    "names 'layout-assignment'": overriding(
        "xla_disable_hlo_passes", string_field="cse,layout-assignment"
    ),
    "names 'copy-insertion'": options(  # as field 30, from XLA_FLAGS
        num_replicas=1, num_partitions=1, debug_options=b"\xf2\x01\x0ecopy-insertion"
    ),
}
CASES = (
    {message: (text, b"") for message, text in REFUSED.items()}
    | {message: (text, FOUR) for message, text in REFUSED_ON_FOUR.items()}
    | {message: (plus(1), serialized) for message, serialized in REFUSED_OPTIONS.items()}
)


@pytest.mark.parametrize("message", CASES)
def test_a_bad_program_fails_alone(client, message):
    text, serialized = CASES[message]
    with pytest.raises(errors.Error, match=message):
        client.compile(text, options=serialized)


def test_nesting_up_to_the_limit_runs(client):
    executable = client.compile(nested_calls(160))
    assert client.get(
        client.make(execute={"executable": executable, "inputs": [client.put(0, 0)]})
    ) == [0, 0]


def test_a_kernel_with_too_few_results_is_not_called(client):
    executable = client.compile(custom_call("lapack_sgetrf_ffi", FFI))
    result = client.make(execute={"executable": executable, "inputs": [client.put(0, 0)]})
    with pytest.raises(errors.InvalidArgument, match="Wrong number of results"):
        client.get(result)


def test_machine_code_is_not_a_program(client, through_jax):
    cpu = jax.devices("client")[0]
    with jax.default_device(cpu):
        local = jax.jit(jnp.negative).lower(np.float32(1)).compile().runtime_executable()
    code = cpu.client.serialize_executable(local)
    for format in (0, 1):
        with pytest.raises(errors.Error, match="not StableHLO"):
            client.stream.request(Command(compile={"format": format}), [np.frombuffer(code, "u1")])
    remote = jax.devices()[0]
    with pytest.raises(jax.errors.JaxRuntimeError, match="Outboard"):
        remote.client.deserialize_executable(code, [remote], None)


def test_no_option_writes_a_file(through_jax, tmp_path):
    lowered = jax.jit(jnp.cosh).lower(np.float32(1))
    for name in ("xla_dump_to", "xla_gpu_dump_autotune_results_to", "xla_gpu_kernel_cache_file"):
        with pytest.raises(jax.errors.JaxRuntimeError, match="PERMISSION_DENIED"):
            lowered.compile({name: str(tmp_path / "file")})
    assert not list(tmp_path.iterdir())


def test_a_callback_index_past_the_table(through_jax):
    def function(x):
        call = jax.ffi.ffi_call("xla_ffi_python_cpu_callback", x, has_side_effect=True)
        return call(jax.pure_callback(np.negative, x, x), index=np.uint64(7))

    with pytest.raises(jax.errors.JaxRuntimeError, match="callback"):
        np.asarray(jax.jit(function)(np.float32(1)))


def test_huge_shapes_and_temporaries(through_jax):
    with pytest.raises(jax.errors.JaxRuntimeError, match="no device could hold"):
        jax.jit(lambda x: jnp.broadcast_to(x, (2**40, 2**40)).sum())(np.float32(1))
    scan = jax.jit(lambda x: jnp.sort(jnp.broadcast_to(x, (2**24, 2**24)) + jnp.eye(2**24))[0, 0])
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        np.asarray(scan(np.float32(1)))


def test_a_callback_that_fails_on_one_device_leaves_none_waiting(through_jax):
    def check(block):
        if block[0] == 2:
            raise ValueError("not two")
        return block

    @jax.jit
    @functools.partial(
        jax.shard_map,
        mesh=jax.sharding.Mesh(np.array(jax.devices()), "i"),
        in_specs=jax.P("i"),
        out_specs=jax.P(),
        check_vma=False,
    )
    def total(block):
        return jax.lax.psum(io_callback(check, block, block), "i")

    with pytest.raises(jax.errors.JaxRuntimeError, match="ValueError: not two"):
        np.asarray(total(np.float32([0, 1, 2, 3])))
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()
    assert total(np.float32([0, 1, 3, 4])).tolist() == [8]


def test_sparse_indices_out_of_bounds_stay_inside_the_arrays(through_jax):
    dense = np.float32([[1, 2], [3, 4]])
    call = jax.jit(jax.ffi.ffi_call("cpu_csr_sparse_dense_ffi", jax.ShapeDtypeStruct((2, 2), "f4")))
    rows, columns = np.int32([-(2**30), 1, 2**30]), np.int32([-(2**30), 2**30])
    assert call(np.float32([1, 10]), rows, columns, dense).tolist() == [[1, 2], [30, 40]]


def test_sparse_products(through_jax):
    sparse = pytest.importorskip("jax.experimental.sparse")  # which needs SciPy
    dense = np.float32([[1, 2], [3, 4]])
    matrix = sparse.BCSR((np.float32([1, 10]), np.int32([1, 0]), np.int32([0, 1, 2])), shape=(2, 2))
    assert (matrix @ dense).tolist() == [[3, 4], [10, 20]]
    assert (matrix @ dense[0]).tolist() == [2, 10]


def test_a_branch_for_another_platform_may_name_any_target(through_jax):
    def function(x):
        return jax.lax.platform_dependent(x, cpu=jnp.negative, cuda=jax.ffi.ffi_call("theirs", x))

    exported = jax.export.export(
        jax.jit(function),
        platforms=["cuda", "cpu"],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("theirs")],
    )(np.float32(1))
    assert exported.call(np.float32(3)) == -3


ABSURD_OPS = [
    ("RandomUniform", 0, {"shape": [2**40, 2**40], "dtype": "float32"}),
    ("RandomUniform", 0, {"shape": [2**23, 2**23], "dtype": "float32"}),
    ("Tile", 1, {"multiples": [2**62]}),
    ("Tile", 1, {"multiples": [2**46]}),
]


@pytest.mark.parametrize(("op", "inputs", "attributes"), ABSURD_OPS)
def test_an_op_with_absurd_attributes(four_device_server, op, inputs, attributes):
    with outboard.connect(four_device_server.address) as s:
        x = s.tensor(np.float32([1, 2]))
        refusals = errors.InvalidArgument, errors.ResourceExhausted
        with pytest.raises(refusals, match=r"\d{10}|2\^|needs [\d.]+ [TP]iB"):
            s.run("Sum", s.run(op, *[x] * inputs, **attributes)).numpy()
        assert (x + x).numpy().tolist() == [2, 4]


def test_a_result_that_the_machine_could_not_allocate_fails_its_fetch(tmp_path):
    spread = jax.jit(lambda x: (x + 1, jnp.broadcast_to(x[0], (2**46,))))
    with Server(tmp_path, "--device-memory", "1PiB", platform="cpu") as server, using(server):
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"[Oo]ut of memory"):
            np.asarray(spread(jnp.ones(2))[0])
        assert jnp.ones(2).sum() == 2
