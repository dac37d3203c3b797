"""Makes glibc give back the memory of sessions that have ended. Other C libraries need no help."""

import ctypes
import os

_M_ARENA_MAX = -8
_libc = ctypes.CDLL(None)


def use_one_arena() -> None:
    """Before any thread starts. `malloc_trim` leaves up to 64 MiB at the top of each other one."""
    if hasattr(_libc, "mallopt") and "MALLOC_ARENA_MAX" not in os.environ:
        _libc.mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
