"""What the C library does with the memory that is freed."""

import ctypes
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3  # glibc's names


def keep_freed_memory() -> None:
    """glibc returns each step's large arrays to the system, and faulting them in again doubles a step's time."""
    if platform.libc_ver()[0] == "glibc":
        for option, megabytes in ((_TRIM_THRESHOLD, 1024), (_TOP_PAD, 64), (_MMAP_THRESHOLD, 32)):
            ctypes.CDLL(None).mallopt(option, megabytes << 20)
