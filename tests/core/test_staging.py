"""A staging block is reused only once nothing can see it."""

import threading

import numpy as np

from outboard_server.xla.staging import BULK_BYTES, Disposal, StagingMemory
from servers import eventually


def test_a_block_returns_after_its_last_view_and_then_expires():
    memory = StagingMemory()
    first = memory.take(BULK_BYTES)
    address = first.ctypes.data
    view = np.ndarray((4,), np.float32, first, 64)[1:].view(np.uint8)
    del first
    second = memory.take(BULK_BYTES)
    assert second.ctypes.data != address
    del view
    assert len(memory._spare) == 1
    assert memory.take(BULK_BYTES).ctypes.data == address
    eventually(lambda: not memory._spare)


def test_disposal_takes_one_list_at_a_time_and_frees_it_elsewhere():
    began, may_end, threads = threading.Event(), threading.Event(), []

    class Slow:
        def __del__(self):
            threads.append(threading.current_thread())
            began.set()
            may_end.wait()

    disposal, second = Disposal(), [object()]
    disposal.take([Slow()])
    began.wait()
    disposal.take(second)
    may_end.set()
    assert second
    assert threads != [threading.current_thread()]
    eventually(lambda: disposal.take(second) or not second)
