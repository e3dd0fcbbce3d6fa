"""Memory that vLLM's scheduler shares with the workers on its machine.

It is an anonymous file, which a worker opens through /proc. Unlike a file in /dev/shm, it needs no
volume of its size, and a crash leaves nothing behind.
"""

import mmap
import os
import subprocess
import sys


class SharedMemory:
    """The scheduler's end. All of its pages are allocated at once, so no read waits for one."""

    def __init__(self, size: int) -> None:
        """Raises OSError if this system cannot share memory in this way."""
        if sys.platform != "linux":
            raise OSError("it needs Linux")
        # The descriptor stays open for the life of the process: the path exists only that long.
        descriptor = os.memfd_create("mmstitch")
        self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        try:
            _require_others_can_open(self.path)
            os.ftruncate(descriptor, size)
            self.mapping = attach(self.path)
        except OSError:
            os.close(descriptor)
            raise


def attach(path: str) -> mmap.mmap:
    """Map all of a SharedMemory into this process."""
    descriptor = os.open(path, os.O_RDWR)
    try:
        return mmap.mmap(descriptor, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    finally:
        os.close(descriptor)


def _require_others_can_open(path: str) -> None:
    """A sandbox may forbid it. A worker that found out by itself would crash vLLM."""
    code = "import sys; open(sys.argv[1], 'r+b')"
    probe = subprocess.run([sys.executable, "-I", "-S", "-c", code, path], capture_output=True)
    if probe.returncode:
        raise PermissionError(f"another process cannot open {path}")
