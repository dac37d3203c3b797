"""Three threads take random steps on arrays of their own, and check each against NumPy."""

import faulthandler
import gc
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import outboard

LENGTH = 48 << 10
HUNG_SECONDS = 45


def negate(x):
    return -np.asarray(x)


def negate_on_the_device(x):
    return np.asarray(-jnp.asarray(np.asarray(x)))


def calling(callback, **options):
    def program(x):
        return io_callback(callback, jax.ShapeDtypeStruct(x.shape, x.dtype), x + 1, **options)

    return jax.jit(program, donate_argnums=0)


increment = jax.jit(lambda x: x + 1, donate_argnums=0)
reverse = jax.jit(lambda x: x[::-1] + x.max())
ordered, nested = calling(negate, ordered=True), calling(negate_on_the_device)


def sharded(x):
    return jax.device_put(x, NamedSharding(Mesh(jax.devices(), "i"), PartitionSpec("i")))


def gathered(x):
    return jax.device_put(x, jax.devices()[0])


def through_the_shelf(x):
    outboard.publish(name := f"array-{id(x)}", x)
    try:
        return outboard.attach(name)
    finally:
        outboard.unpublish(name)


def fetched_while_donated(x):
    x.copy_to_host_async()
    return increment(x)


def negated_in_shards(x):
    spec, mesh = PartitionSpec("i"), Mesh(jax.devices(), "i")

    def shard(part):
        return io_callback(negate, jax.ShapeDtypeStruct(part.shape, part.dtype), part)

    return jax.shard_map(shard, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(x)


negated_in_shards = jax.jit(negated_in_shards)
STEPS = [
    (increment, lambda x: x + 1),
    (fetched_while_donated, lambda x: x + 1),
    (reverse, lambda x: x[::-1] + x.max()),
    (ordered, lambda x: -(x + 1)),
    (nested, lambda x: -(x + 1)),
    (lambda x: gathered(reverse(sharded(x))), lambda x: x[::-1] + x.max()),
    (lambda x: gathered(negated_in_shards(sharded(x))), lambda x: -x),
    (lambda x: jax.device_put(x, may_alias=False), lambda x: x),
    (lambda x: gathered(np.array(x)), lambda x: x),
    (through_the_shelf, lambda x: x),
]


def work(seed, steps):
    chance, counts = random.Random(seed), Counter()
    expected = [np.arange(LENGTH, dtype=np.int32) + chance.randrange(99) for _ in range(3)]
    held = list(map(gathered, expected))
    for _ in range(steps):
        faulthandler.dump_traceback_later(HUNG_SECONDS, exit=True)
        index, (remote, local) = chance.randrange(len(held)), chance.choice(STEPS)
        try:
            held[index], expected[index] = remote(held[index]), local(expected[index])
            counts["steps"] += 1
        except (jax.errors.JaxRuntimeError, ValueError, outboard.ResourceExhausted) as error:
            assert "RESOURCE_EXHAUSTED" in str(error) or isinstance(error, outboard.Error), error
            counts["refusals"] += 1  # which must have left the input as it was
        if chance.random() < 0.3:
            np.testing.assert_array_equal(np.array(held[index]), expected[index])
    np.testing.assert_array_equal(jax.device_get(held), expected)
    return counts


def main(seed, steps):
    if jax.devices()[0].memory_stats()["bytes_limit"] < 4 << 20:
        # A refusal inside a callback fails a program that has already consumed its input.
        STEPS[:] = [step for step in STEPS if step[0] is not nested]
    with ThreadPoolExecutor() as pool:
        print(dict(sum(pool.map(work, range(3 * seed, 3 * seed + 3), [steps] * 3), Counter())))
    gc.collect()
    left = jax.devices()[0].memory_stats()["bytes_in_use"]
    assert left < LENGTH, f"{left} bytes are still held"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
