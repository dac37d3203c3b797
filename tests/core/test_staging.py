"""A staging block is reused only once nothing can see it."""

import numpy as np

from outboard_server.staging import SMALLEST_KEPT, StagingMemory
from servers import eventually


def test_a_block_returns_after_its_last_view_and_then_expires():
    memory = StagingMemory()
    first = memory.take(SMALLEST_KEPT)
    address = first.ctypes.data
    view = np.ndarray((4,), np.float32, first, 64)[1:].view(np.uint8)
    del first
    second = memory.take(SMALLEST_KEPT)
    assert second.ctypes.data != address
    del view
    assert len(memory._spare) == 1
    assert memory.take(SMALLEST_KEPT).ctypes.data == address
    eventually(lambda: not memory._spare)
