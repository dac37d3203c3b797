"""Makes glibc give back the memory of sessions that have ended. Other C libraries need no help."""

import ctypes
import os
import threading

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MMAP_BYTES = 32 << 20  # where glibc's own adjustment ends, which the first mallopt turns off
_TRIM_BYTES = 2 * _MMAP_BYTES
_BLOCK_BYTES = 100 << 10  # freeing 64 KiB or more makes an arena look at its top
_ARENAS = min(8 * (os.cpu_count() or 1), 256)

_libc = ctypes.CDLL(None)


def return_freed_memory() -> None:
    """`malloc_trim` leaves up to 64 MiB at the top of every arena but the first.

    Only a free in an arena shrinks that, and a new thread takes over an ended thread's arena. One
    arena for all threads would need none of this, but slows a step with many arrays by a third.
    """
    if not hasattr(_libc, "malloc_trim"):
        return
    _libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)
    _libc.mallopt(_M_TRIM_THRESHOLD, 0)
    together = threading.Barrier(_ARENAS)

    def free_a_block() -> None:
        bytearray(_BLOCK_BYTES)
        together.wait()

    try:
        threads = [threading.Thread(target=free_a_block, daemon=True) for _ in range(_ARENAS)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        _libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
    _libc.malloc_trim(0)
