"""Runs a program's host callbacks in this process, when the server asks for them."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import numpy as np

from outboard.plugin import _edge, abi, callback_errors, channels
from outboard.plugin.callers import Caller
from outboard.plugin.channels import Channel
from outboard.wire.receivers import Answer, Receiver
from outboard.wire.stream import CommandStream
from outboard_proto import dtypes, errors, framing
from outboard_proto.errors import Error
from outboard_proto.framing import Array
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Command, Reply
from outboard_proto.v1.programs_pb2 import CallbackResult, HostCall

_WIDE = frozenset(map(np.dtype, ["int64", "uint64", "float64", "complex128"]))


class _Launch(Receiver):
    """One execution with effects. The host keeps its callbacks alive until its event is settled."""

    holds_window = True

    def __init__(
        self, owner: Callbacks, id: int, event: int, table: int, by_channel: list[Channel]
    ) -> None:
        self.owner, self.id, self.event, self.table = owner, id, event, table
        self.caller = owner.callers.pop(id)
        self.channels = channels.ChannelSet(by_channel)
        self.users = 1  # its reply, and each callback that is running on its behalf
        self.error: Error | None = None

    def finish(self, reply: Reply) -> None:
        self.owner.leave(self)

    def fail(self, error: Error) -> None:
        self.error = error
        self.owner.leave(self)


class _Request(Receiver):
    def __init__(self, owner: Callbacks) -> None:
        self._owner = owner

    def finish(self, reply: Reply) -> None:
        self._owner.start(reply, self.data)

    def fail(self, error: Error) -> None:
        pass


class Callbacks:
    """Each running callback has a thread, so that one may wait for another or use JAX itself."""

    def __init__(self, stream: CommandStream) -> None:
        self.compiling: dict[int, Answer] = {}
        """A question about a compile goes, as if it were the reply, to the thread that waits."""
        self.callers: dict[int, Caller] = {}
        """Of the executions that have yet to reach the sending thread."""
        self._stream = stream
        self._lock = threading.Lock()
        self._launches: dict[int, _Launch] = {}
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None ends a thread
        self._idle_threads = 0
        stream.callback_receiver = lambda: _Request(self)
        stream.on_end = lambda: self._tasks.put(None)

    def prepare(self, completion: int) -> None:
        """On the thread that is about to execute a program. `launch` or `abandon` follows."""
        if completion not in self.callers:
            self.callers[completion] = Caller()
        self.callers[completion].begin()

    def abandon(self, completion: int) -> None:
        if caller := self.callers.get(completion):
            caller.end()
            del self.callers[completion]

    def launch(
        self, completion: int, event: int, table: int, by_channel: list[Channel]
    ) -> Receiver:
        launch = self._launches[completion] = _Launch(self, completion, event, table, by_channel)
        return launch

    def leave(self, launch: _Launch) -> None:
        with self._lock:
            launch.users -= 1
            if launch.users:
                return
            del self._launches[launch.id]
        _edge.settle(launch.event, launch.error)
        launch.caller.end()

    def reply(self, id: int, run: Callable[[], tuple[CallbackResult, Sequence[Array]]]) -> None:
        """Send what a callback returns, or what it raises."""
        try:
            result, arrays = run()
        except BaseException as raised:
            self._send(id, _failure(traceback.format_exc()), ())
            if (
                not isinstance(raised, Exception)
                and threading.current_thread() is threading.main_thread()
            ):
                raise
        else:
            self._send(id, result, arrays)

    def _send(self, id: int, result: CallbackResult, arrays: Sequence[Array]) -> None:
        with contextlib.suppress(Error):  # the request that is calling reports a lost session
            self._stream.send(Command(id=id, callback_result=result), arrays, wait=False)

    def keep_a_thread_ready(self) -> None:
        """Ahead of need: JAX waits for callbacks at exit, when Python may start no thread."""
        with self._lock, contextlib.suppress(RuntimeError):
            if not self._idle_threads:
                threading.Thread(target=self._work, name="outboard-callback", daemon=True).start()
                self._idle_threads += 1

    def start(self, question: Reply, data: memoryview) -> None:
        request = question.callback.request
        with self._lock:
            if launch := self._launches.get(request):
                launch.users += 1
        if launch:
            self._tasks.put(lambda: self._answer(launch, question, data))
        elif compile := self.compiling.get(request):
            compile.finish(question)
        else:
            failure = errors.to_wire(errors.Cancelled("the client no longer waits for this"))
            self._send(question.id, CallbackResult(failure=failure), ())

    def _work(self) -> None:
        self._stream.window.exempt_thread()
        while task := self._tasks.get():
            with self._lock:
                self._idle_threads -= 1
            self.keep_a_thread_ready()
            task()
            del task
            with self._lock:
                self._idle_threads += 1
        self._tasks.put(None)  # for the next thread

    def _answer(self, launch: _Launch, question: Reply, data: memoryview) -> None:
        def run() -> tuple[CallbackResult, Sequence[Array]]:
            call = question.callback.host_call
            try:
                return CallbackResult(), launch.caller.run(lambda: _run(launch, call, data))
            except BaseException:
                return _failure(callback_errors.add(launch.caller, traceback.format_exc())), ()
            finally:
                self.leave(launch)

        self.reply(question.id, run)


def _failure(text: str) -> CallbackResult:
    text = text.encode(errors="backslashreplace").decode()
    return CallbackResult(failure=errors.to_wire(errors.Internal(text)))


def _run(launch: _Launch, callback: HostCall, data: memoryview) -> list[Array]:
    specs = list(map(TensorSpec.from_wire, callback.arguments))
    expected = list(map(TensorSpec.from_wire, callback.results))
    arrays = [np.require(array, requirements="A") for array in framing.unpack(specs, data)]
    with _precision(any(spec.dtype in _WIDE for spec in specs + expected)):
        if callback.send_channels:
            return launch.channels.call(callback, arrays, expected)
        for array in arrays:
            array.flags.writeable = False
        arguments = [None if array.dtype == dtypes.TOKEN else array for array in arrays]
        returned = _from_table(launch.table, callback.index)(*arguments)
    results = []
    for value, spec in zip(returned, expected, strict=True):
        if spec.dtype != dtypes.TOKEN:
            results.append(array := np.asarray(value))
            if (array.shape, array.dtype) != (spec.shape, spec.dtype):
                raise TypeError(f"it must return {spec}, not {array.dtype}{list(array.shape)}")
    return results


def _from_table(address: int, index: int) -> Any:
    table = abi.CallbackTable.from_address(address) if address else None
    if table is None or index >= table.count:
        raise LookupError(f"the program calls host callback {index}, which it was not given")
    return (ctypes.py_object * table.count).from_address(table.callbacks)[index]


def _precision(is_wide: bool) -> contextlib.AbstractContextManager[Any]:
    """A program may have been compiled with 64-bit types, and launched without."""
    jax = sys.modules.get("jax")
    return jax.enable_x64(True) if jax and is_wide else contextlib.nullcontext()
