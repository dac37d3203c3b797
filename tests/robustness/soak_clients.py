"""The soak's clients. Each is a process that checks every value, until its time is up."""

import contextlib
import logging
import os
import random
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import outboard
from outboard_proto import processes
from outboard_proto.v1.outboard_pb2 import Process
from robustness.visiting import persistently

LENGTHS = [8, 8, 1 << 12, 1 << 12, 1 << 16, 1 << 18]
WORKED, IDLED, ENDED_BY_SERVER = 0, 3, 4
_ENDINGS = ("evicted", "--resume-grace")


def visit(kind, address, seed, seconds, pause, is_distant, steps):
    """`steps` is a shared array, in which this client counts at the position of its kind."""
    logging.getLogger("outboard").setLevel(logging.CRITICAL)
    if is_distant:  # so the server cannot see it die, and must wait out the grace
        processes.this_process = Process
    chance, deadline, code = random.Random(seed), time.monotonic() + seconds, IDLED
    try:
        client = KINDS[kind](address, chance)
        while time.monotonic() < deadline:
            with _unless("RESOURCE_EXHAUSTED", "ResourceExhausted", then=client.held.clear):
                client.step()
                steps[list(KINDS).index(kind)] += 1
                code = WORKED
            time.sleep(chance.uniform(0, 2 * pause))
        if chance.random() < 0.7:  # the others leave without a word
            with _unless("ResourceExhausted"):
                client.close()
    except Exception as error:
        if not any(ending in str(error) for ending in _ENDINGS):
            raise
        code = ENDED_BY_SERVER
    os._exit(code)


@contextlib.contextmanager
def _unless(*marks, then=lambda: None):
    try:
        yield
    except Exception as error:
        if not any(mark in repr(error) for mark in marks):
            raise
        then()


class _Client:
    def __init__(self, chance):
        self.chance = chance
        self.held = []

    def step(self):
        getattr(self, self.chance.choice([name for name in dir(self) if name.startswith("do_")]))()

    def fresh(self):
        return np.arange(self.chance.choice(LENGTHS), dtype=np.int32) + self.chance.randrange(99)

    def keep(self, remote, expected):
        self.held[:] = [*self.held[-3:], (remote, expected)]

    def some(self):
        if not self.held or self.chance.random() < 0.3:
            self.keep(self.put(array := self.fresh()), array)
        return self.chance.choice(self.held)

    def do_fetch(self):
        _check(*self.some())

    def do_compute(self):
        remote, expected = self.some()
        self.keep(remote + remote, expected + expected)

    def do_publish(self):
        remote, _ = self.some()
        name, persist = self.chance.choice("ab"), self.chance.random() < 0.1
        self.api.publish(name, {"x": remote, "twice": remote + remote}, persist=persist)

    def do_attach(self):
        with _unless("NotFound", "NOT_FOUND"):
            tree = self.api.attach(self.chance.choice("ab"))
            self.keep(tree["x"], expected := np.array(tree["x"]))
            _check(tree["twice"], expected + expected)


class _Ops(_Client):
    def __init__(self, address, chance):
        super().__init__(chance)
        self.api = persistently(outboard.connect, address)
        self.put, self.close = self.api.tensor, self.api.close

    def do_wait_for_a_value(self):
        array = self.fresh()
        pending = self.api.pending("int32", [None])
        total = pending + pending
        if self.chance.random() < 0.3:
            self.waiting = pending, total  # for the session's end to clear away
        else:
            pending.attach(array)
            _check(total, array + array)

    def do_update(self):
        remote, expected = self.some()
        variable = self.api.variable(value=remote)
        variable.assign_add(remote)
        _check(variable.read(), expected + expected)

    def do_trace(self):
        remote, expected = self.some()
        function = self.api.function(lambda x: x - x * x, outboard.TensorSpec([None], "int32"))
        _check(function(remote), expected - expected * expected)

    def do_read_a_checkpoint(self):
        _check(self.api.checkpoint("sliced/ckpt").read("rows"), np.arange(15).reshape(5, 3))

    def do_unpublish(self):
        with _unless("NotFound"):
            self.api.unpublish(self.chance.choice("ab"))


class _Jax(_Client):
    api, put = outboard, staticmethod(jax.device_put)

    def __init__(self, address, chance):
        super().__init__(chance)
        persistently(outboard.use, address)
        self.sharding = NamedSharding(Mesh(jax.devices(), "i"), PartitionSpec("i"))

    def close(self):
        outboard.plugin.backend.server.client.stream.close()

    def do_donate(self):
        self.keep(_increment(self.put(array := self.fresh())), array + 1)

    def do_call_back(self):
        remote, expected = self.some()
        _check(_negate_on_host(remote), -expected)

    def do_shard(self):
        array = self.fresh()
        _check(jnp.max(jax.device_put(array, self.sharding)), array.max())


KINDS = {"ops": _Ops, "jax": _Jax}
_increment = jax.jit(lambda x: x + 1, donate_argnums=0)
_negate_on_host = jax.jit(lambda x: io_callback(lambda y: -np.asarray(y), jax.typeof(x), x))


def _check(remote, expected):
    np.testing.assert_array_equal(np.asarray(remote), expected)
