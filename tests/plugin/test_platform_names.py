"""On a CPU server, "cpu" names the server's devices, and callbacks still read theirs at home."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.sharding import NamedSharding, PartitionSpec

from remote_jax import is_remote

pytestmark = pytest.mark.usefixtures("four_remote")

X = np.arange(4, dtype=np.float32)
CALLBACKS = {
    "pure": lambda function, x: jax.pure_callback(function, x, x),
    "io": lambda function, x: io_callback(function, x, x),
    "debug": jax.debug.callback,
}


def test_the_platforms_name_finds_the_default_devices():
    assert jax.devices("cpu") == jax.local_devices(backend="cpu") == jax.devices()
    assert jax.devices("outboard") == jax.devices()
    assert not is_remote(jax.device_put(X, jax.devices("client")[0]))


def test_work_that_names_the_cpu_runs_on_the_server():
    with jax.default_device("cpu"):
        by_name = jnp.asarray(X) + 0
    with pytest.warns(DeprecationWarning, match="backend"):
        by_backend = jax.jit(lambda x: x + 0, backend="cpu")(X)
    committed = jax.device_put(X, jax.devices()[0])
    for array in (by_name, by_backend, pickle.loads(pickle.dumps(committed)), jnp.from_dlpack(X)):
        assert is_remote(array)
        assert (array + committed).tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("kind", CALLBACKS)
@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_callback_combines_its_argument_with_the_programs_arrays(kind, transform):
    theirs = [jnp.asarray(X), jax.device_put(X, jax.devices()[0])]
    sums, kept = [], []

    def combine(value):
        sums.extend((value + array).tolist() for array in theirs)
        kept.append(value)
        return value

    jax.block_until_ready(transform(lambda x: CALLBACKS[kind](combine, x))(jnp.asarray(X)))
    jax.effects_barrier()
    assert sums == [[0, 2, 4, 6]] * 2
    for array in theirs:
        assert is_remote(later := kept[0] + array)
        assert later.tolist() == [0, 2, 4, 6]


def test_a_callback_combines_its_argument_with_a_sharded_array():
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    sharded = jax.device_put(X, NamedSharding(mesh, PartitionSpec("x")))
    run = jax.jit(lambda x: jax.pure_callback(lambda value: value * sharded, x, x))
    assert run(X).tolist() == [0, 1, 4, 9]


@pytest.mark.parametrize("kind", CALLBACKS)
def test_a_callback_that_keeps_to_its_arguments_does_not_use_the_server(kind):
    made = []

    def work(value):
        made.extend([value, value[0] + 1, jnp.ones(2)])
        return np.sin(value)

    jax.block_until_ready(jax.jit(lambda x: CALLBACKS[kind](work, x))(X))
    jax.effects_barrier()
    assert [is_remote(array) for array in made] == [False] * 3


def test_printing_a_host_value_does_not_use_the_server():
    seen = []
    jax.debug.callback(lambda *values: seen.extend(values), X, 2.0)
    assert [is_remote(array) for array in seen] == [False] * 2


def test_uncommitted_arrays_move_between_the_two_cpus_on_every_call(server):
    """In a process of its own, since a failure is a deadlock that holds the GIL."""
    code = """
        import faulthandler, jax, jax.numpy as jnp
        faulthandler.dump_traceback_later(60, exit=True)
        server, client = jax.devices()[0], jax.devices("client")[0]
        draw = jax.jit(lambda x, key: x + jax.random.randint(key, (), 1, 2))
        for source, target in (server, client), (client, server):
            with jax.default_device(source):
                calls = [(jnp.asarray(number), jax.random.key(number)) for number in range(6)]
            with jax.default_device(target):
                compiled = draw.lower(*calls[0]).compile()
                results = [draw(*call) for call in calls[:3]] + [compiled(*c) for c in calls[3:]]
            print([int(x) for x in results], {x.device for x in results} == {target})
    """
    assert server.run(code) == "[1, 2, 3, 4, 5, 6] True\n" * 2
