"""Host callbacks run in the client that launched them."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from servers import eventually

pytestmark = pytest.mark.usefixtures("remote")


@pytest.fixture(autouse=True)
def forget_failures():
    """JAX raises a failed callback's error at every barrier, until another callback has run."""
    yield
    jax._src.dispatch.runtime_tokens.clear()


def test_debug_print(capsys):
    jax.jit(lambda x: jax.debug.print("x is {}", x))(jnp.arange(2))
    jax.effects_barrier()
    assert capsys.readouterr().out == "x is [0 1]\n"


@pytest.mark.parametrize("shape", [(), (0,), (3, 5), (700, 500)])
def test_arguments_and_results_of_mixed_types(shape):
    arguments = [
        np.full(shape, 3, dtype) for dtype in ("int8", "float32", jnp.bfloat16, "complex64")
    ]

    def double(*arrays):
        return [np.asfortranarray(array + array).reshape(shape) for array in arrays]

    results = jax.jit(lambda *xs: jax.pure_callback(double, list(xs), *xs))(*arguments)
    for result, argument in zip(results, arguments, strict=True):
        assert result.dtype == argument.dtype
        np.testing.assert_array_equal(result, argument + argument)


def test_64_bit_values():
    with jax.enable_x64(True):
        x = jnp.asarray(2**40)
        assert int(jax.jit(lambda x: jax.pure_callback(lambda v: v + 1, x, x))(x)) == 2**40 + 1


@pytest.mark.parametrize("ordered", [True, False])
def test_one_threads_callbacks_run_in_order(ordered):
    seen = []
    note = jax.jit(lambda x: io_callback(lambda v: seen.append(int(v)), None, x, ordered=ordered))
    for number in range(100):
        note(np.int32(number))
    jax.effects_barrier()
    assert seen == list(range(100))


def test_a_callback_in_a_loop_feeds_the_next_step():
    def step(total, _):
        return io_callback(lambda v: v * 2, total, total, ordered=True), total

    _, totals = jax.lax.scan(step, jnp.int32(1), length=5)
    assert totals.tolist() == [1, 2, 4, 8, 16]


def test_a_callback_may_use_the_server_and_call_back_again():
    device = jax.devices()[0]
    inner = jax.jit(lambda x: jax.pure_callback(np.negative, x, x) * 10)

    def outer(value):
        return np.asarray(inner(jax.device_put(np.asarray(value), device)))

    x = jnp.arange(3.0)
    assert jax.jit(lambda x: jax.pure_callback(outer, x, x) + 1)(x).tolist() == [1, -9, -19]


def test_callbacks_of_two_threads_may_wait_for_each_other():
    barrier, results = threading.Barrier(2), []

    def meet(value):
        barrier.wait(60)
        return value

    run = jax.jit(lambda x: io_callback(meet, x, x, ordered=True))
    threads = [
        threading.Thread(target=lambda n=n: results.append(int(run(np.int32(n))))) for n in (1, 2)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(results) == [1, 2]


def test_an_exception_reaches_the_caller_and_the_program_can_run_again():
    def check(value):
        if value < 0:
            raise ValueError(f"{value} is negative")
        return value

    run = jax.jit(lambda x: jax.pure_callback(check, x, x))
    with pytest.raises(jax.errors.JaxRuntimeError, match="ValueError: -1 is negative") as raised:
        (run(np.int32(-1)) + 1).block_until_ready()
    assert "outboard_server" not in str(raised.value)
    with pytest.raises(jax.errors.JaxRuntimeError, match="-1 is negative"):
        jax.effects_barrier()
    assert int(run(np.int32(4))) == 4


def test_a_failed_ordered_callback_does_not_fail_later_ones():
    seen = []
    note = jax.jit(lambda x: io_callback(lambda v: seen.append(6 // int(v)), None, x, ordered=True))
    note(np.int32(0))
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        jax.effects_barrier()
    for number in (1, 2, 3):
        note(np.int32(number))
    jax.effects_barrier()
    assert seen == [6, 3, 2]


def test_buffer_callback_says_what_to_use_instead():
    from jax.experimental.buffer_callback import buffer_callback

    x = jnp.ones(2)
    with pytest.raises(jax.errors.JaxRuntimeError, match="use pure_callback"):
        buffer_callback(lambda *_: None, x)(x)


CLIENT = """
import jax, numpy as np
from jax.experimental import io_callback
def answer(value):
    return value + np.int32(input("called\\n"))
print(jax.jit(lambda x: io_callback(answer, x, x, ordered={ordered}))(np.int32(1)))
"""


@pytest.mark.parametrize("ordered", [False, True])
def test_clients_share_the_compile_and_each_gets_its_own_callbacks(own_server, ordered):
    for number in (10, 20):
        with own_server.start(CLIENT.format(ordered=ordered)) as client:
            assert client.communicate(f"{number}\n")[0] == f"called\n{number + 1}\n"
        if number == 10:
            compilations = own_server.status().compilations
    assert own_server.status().compilations == compilations


def test_a_stuck_or_vanished_client_blocks_no_other(own_server):
    code = CLIENT.format(ordered=False)
    with own_server.start(code) as stuck:
        assert stuck.stdout.readline() == "called\n"
        with own_server.start(code) as other:
            assert other.communicate("5\n")[0] == "called\n6\n"
        assert own_server.status().compilations == 1
        stuck.kill()
    eventually(lambda: not own_server.status().sessions)
    with own_server.start(code) as later:
        assert later.communicate("7\n")[0] == "called\n8\n"


def test_callbacks_still_run_when_the_program_exits_at_once(server):
    code = """
        import jax, numpy as np
        say = jax.jit(lambda x: jax.debug.print("{}", x))
        for number in range(20):
            say(np.int32(number))
    """
    assert server.run(code).split() == list(map(str, range(20)))
