"""TensorFlow eager remote execution against a tf.distribute.Server."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from peers.interface import STATE_COUNT, STATE_SHAPE, Array, Peer
from peers.servers import HOST, free_port, module_server

DEVICE = "/job:worker/replica:0/task:0/device:CPU:0"


def _cluster(port: int) -> Any:
    return tf.train.ClusterSpec({"worker": [f"{HOST}:{port}"]})


def _require_remote(handle: Any) -> None:
    if handle.backing_device != DEVICE:
        raise AssertionError(f"value is not on the worker: {handle.backing_device}")


class Client(Peer[Any]):
    """`function` sends the tiny op through tf.function too; step always uses it."""

    packages = ("tensorflow-cpu",)

    def __init__(self, asynchronous: bool = False, function: bool = False, xla: bool = False):
        self._asynchronous, self.calls_function, self._xla = asynchronous, function, xla
        self._port = free_port()
        self._scope = contextlib.ExitStack()

    def serve(self, scratch: Path) -> contextlib.AbstractContextManager[int]:
        return module_server(__name__, self._port, scratch)

    def _compile(self, body: Callable[..., Any], spec: Any) -> Any:
        inner = tf.function(body, jit_compile=True, autograph=False) if self._xla else body
        # Called directly on a remote device, a jit_compile function fails; nested, it works.
        return tf.function(lambda x: inner(x), autograph=False).get_concrete_function(spec)

    def connect(self) -> None:
        tf.config.experimental_connect_to_cluster(_cluster(self._port))
        tf.config.experimental.set_synchronous_execution(not self._asynchronous)
        self._scope.enter_context(tf.device(DEVICE))
        if self.calls_function:
            self._add_one = self._compile(lambda x: x + 1, tf.TensorSpec(None))
        else:
            one = self.put(np.ones((), np.float32))
            self._add_one = lambda x: tf.raw_ops.AddV2(x=x, y=one)

    def close(self) -> None:
        self._scope.close()

    def put(self, value: Array) -> Any:
        handle = tf.raw_ops.Identity(input=value)
        self.wait(handle)
        return handle

    def get(self, handle: Any) -> Array:
        return np.asarray(memoryview(handle))  # .numpy() would copy once more

    def add_one(self, handle: Any) -> Any:
        return self._add_one(handle)

    def wait(self, handle: Any) -> None:
        context.async_wait()
        _require_remote(handle)

    def put_state(self, values: Sequence[Array]) -> list[Any]:
        spec = [tf.TensorSpec(STATE_SHAPE)] * STATE_COUNT
        self._step = self._compile(lambda xs: [x + 1 for x in xs], spec)
        return [self.put(value) for value in values]

    def step(self, state: list[Any]) -> Any:
        return self._step(state)

    def get_state(self, state: list[Any], index: int) -> Array:
        _require_remote(state[index])
        return self.get(state[index])


def serve_forever(port: int) -> None:
    tf.distribute.Server(_cluster(port), job_name="worker", task_index=0).join()
