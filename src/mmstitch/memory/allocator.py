"""Keeps freed memory for reuse.

By default glibc hands each large block back to the system, and its next use faults every page in
again. That took a tenth of a tower's time on a CPU, and more of a large embedding's way through.
"""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3  # from malloc.h


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, mebibytes in {
            _M_MMAP_THRESHOLD: 32,
            _M_TOP_PAD: 64,
            _M_TRIM_THRESHOLD: 128,
        }.items():
            ctypes.CDLL(None).mallopt(option, mebibytes * 2**20)
