"""How much memory this process has. Only Linux tells; elsewhere each figure is 0."""

import mmap
import sys
from pathlib import Path

_STATM = Path("/proc/self/statm")
# The positions of two fields in that file.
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
    with _STATM.open("rb", buffering=0) as file:  # a media worker asks several times for each file
        pages = file.read().split()[field]
    return int(pages) * mmap.PAGESIZE
