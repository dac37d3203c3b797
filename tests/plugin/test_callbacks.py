"""Host callbacks run in the client that launched them."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from servers import eventually, run_python

pytestmark = pytest.mark.usefixtures("remote")


def check(value):
    if value < 0:
        raise ValueError(f"{value} is negative")
    return value


KINDS = {
    "pure": lambda f, x: jax.pure_callback(f, x, x),
    "io": lambda f, x: io_callback(f, x, x),
    "ordered": lambda f, x: io_callback(f, x, x, ordered=True),
    "debug": lambda f, x: (jax.debug.callback(f, x), x + 0)[1],
}


def program(kind, callback):
    return jax.jit(lambda x: KINDS[kind](callback, x))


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


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("read", [np.asarray, lambda y: jax.block_until_ready([y + 1, y])])
def test_an_error_that_was_caught_is_not_raised_again(kind, read):
    run = program(kind, check)
    for then in (jax.effects_barrier, lambda: None):
        with pytest.raises(jax.errors.JaxRuntimeError, match="ValueError: -1 is neg") as raised:
            read(run(np.int32(-1)))
        assert "outboard_server" not in str(raised.value)
        then()
        assert int(run(np.int32(4))) == 4
    jax.effects_barrier()


@pytest.mark.parametrize("kind", ["pure", "io", "debug"])
def test_an_error_that_nobody_read_is_raised_by_one_barrier(kind):
    run = program(kind, check)
    _, caught, probed, _, _ = [run(np.int32(number)) for number in (1, -1, -1, -2, 2)]
    with pytest.raises(jax.errors.JaxRuntimeError, match="-1 is negative"):
        caught.block_until_ready()
    probed.copy_to_host_async()
    eventually(probed.is_ready)
    with pytest.raises(jax.errors.JaxRuntimeError, match="-1 is negative") as raised:
        jax.effects_barrier()
    assert raised.value.__notes__[1:] == ["  ValueError: -2 is negative"]
    jax.effects_barrier()


def test_a_later_ordered_callback_does_not_hide_an_error_that_nobody_read():
    run = program("ordered", check)
    run(np.int32(-1))
    with pytest.raises(jax.errors.JaxRuntimeError, match="-1 is negative"):
        run(np.int32(1))  # which raises it in some versions of JAX
        jax.effects_barrier()
    assert int(run(np.int32(2))) == 2
    jax.effects_barrier()


def test_a_threads_error_is_its_own_until_it_ends():
    run = program("io", check)
    with ThreadPoolExecutor(1) as pool:
        eventually(pool.submit(run, np.int32(-1)).result().is_ready)
        jax.effects_barrier()
    with pytest.raises(jax.errors.JaxRuntimeError, match="-1 is negative"):
        jax.effects_barrier()


@pytest.mark.parametrize("is_caught", [True, False])
def test_only_an_error_that_nobody_read_fails_the_exit(server, is_caught):
    code = f"""
        import contextlib, logging, jax, numpy as np
        logging.disable()
        invert = jax.jit(lambda x: (jax.debug.callback(lambda v: 1 // int(v), x), x + 1)[1])
        failed = invert(np.int32(0))
        if {is_caught}:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                print(failed)
        else:
            invert(np.int32(1))
        print("done")
    """
    result = run_python(code, OUTBOARD_ADDRESS=server.address)
    assert (result.stdout, result.returncode) == ("done\n", int(not is_caught))
    assert result.stderr.count("ZeroDivisionError") == int(not is_caught)
    assert not (is_caught and result.stderr)


@pytest.mark.parametrize("kind", KINDS)
def test_a_callback_sees_the_context_and_settings_of_its_launch(kind):
    name, seen, go = contextvars.ContextVar("name", default="unset"), [], threading.Event()
    started = threading.Event()

    def note(value):
        started.set()
        go.wait()
        config = jax.config
        settings = config.jax_default_matmul_precision, config.jax_numpy_rank_promotion
        seen.append((name.get(), jnp.asarray(1).dtype, *settings))
        return value

    run = program(kind, note)
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        token = name.set("first")
        jax.config.update("jax_numpy_rank_promotion", "raise")
        try:
            run(np.int32(1))
            started.wait()
        finally:
            jax.config.update("jax_numpy_rank_promotion", "allow")
    go.set()
    name.set("second")
    run(np.int32(1))
    name.reset(token)
    run(np.int32(1))
    jax.effects_barrier()
    assert seen == [
        ("first", "int64", "highest", "raise"),
        ("second", "int32", None, "allow"),
        ("unset", "int32", None, "allow"),
    ]


def test_a_launch_that_is_refused_holds_up_no_barrier():
    run = jax.jit(lambda x, y: io_callback(np.copy, x, x) + y, donate_argnums=0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="donate"):
        run(x := jnp.ones(2), x)
    jax.effects_barrier()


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
