"""How much memory this process has. Only Linux tells; elsewhere each figure is 0."""

import mmap
import sys
from pathlib import Path

# Fields of /proc/self/statm.
_RESIDENT = 1
_DATA = 5


def resident_bytes() -> int:
    return _read(_RESIDENT)


def data_bytes() -> int:
    """Its private, writable memory, touched or not, which is what RLIMIT_DATA counts."""
    return _read(_DATA)


def _read(field: int) -> int:
    if sys.platform != "linux":
        return 0
    pages = Path("/proc/self/statm").read_bytes().split()[field]
    return int(pages) * mmap.PAGESIZE
