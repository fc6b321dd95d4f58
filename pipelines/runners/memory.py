"""How glibc's allocator treats what a worker frees."""

import ctypes
import platform

_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # glibc's names


def keep_freed_memory() -> None:
    """Else each step's large arrays go back to the system, and faulting them in again can double a step's time."""
    if _IS_GLIBC:
        for option, megabytes in ((_TRIM_THRESHOLD, 1024), (_TOP_PAD, 64), (_MMAP_THRESHOLD, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)


def return_freed_memory() -> None:
    """Between two stages, so that the large arrays of one do not come on top of the other's many small ones."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
