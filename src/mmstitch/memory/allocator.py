"""Tunes glibc's malloc to keep freed memory for reuse.

By default glibc hands each large block back to the system, and its next use faults every page in
again. That takes a tenth of a tower's time on a CPU, and more of a large embedding's transfer.
"""

import ctypes
import platform

# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

_MIB = 2**20


def keep_freed_memory() -> None:
    if not _is_glibc():
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 32 * _MIB)  # smaller blocks come from the heap
    mallopt(_M_TOP_PAD, 64 * _MIB)  # the heap grows by this much more than is asked for
    mallopt(_M_TRIM_THRESHOLD, 128 * _MIB)  # and shrinks only when this much is free


def return_freed_memory() -> None:
    """Give the free pages in the middle of the heap back too."""
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _is_glibc() -> bool:
    libc_name, _ = platform.libc_ver()
    return libc_name == "glibc"
