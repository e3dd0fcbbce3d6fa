"""The memory that a worker decodes into, and that its service then reads without a copy.

It is an anonymous file. Unlike a file in /dev/shm, which a container limits to 64 MB, it needs no
volume, and a crash leaves nothing behind.
"""

import mmap
import os
import sys
import tempfile
from typing import Self

# So much stays mapped between images, because new pages would cost a fifth of a photo's decode.
REUSED_BYTES = 128 * 2**20  # a photo of 32 megapixels


class PixelBuffer:
    """One process's mapping of the shared file. Pages take memory from their first use on."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._reused = memoryview(mmap.mmap(descriptor, REUSED_BYTES))

    @classmethod
    def create(cls) -> Self:
        if sys.platform == "linux":
            descriptor = os.memfd_create("mmstitch-pixels")
        else:
            with tempfile.TemporaryFile() as file:
                descriptor = os.dup(file.fileno())
        os.ftruncate(descriptor, REUSED_BYTES)
        return cls(descriptor)

    def view(self, size: int) -> memoryview:
        """The buffer's first `size` bytes. It grows if it must, until `shrink`."""
        if size <= REUSED_BYTES:
            return self._reused[:size]
        os.ftruncate(self.descriptor, size)
        return memoryview(mmap.mmap(self.descriptor, size))

    def shrink(self) -> None:
        """Give back what a large image took. No view of that image may be read afterwards."""
        os.ftruncate(self.descriptor, REUSED_BYTES)

    def close(self) -> None:
        os.close(self.descriptor)
        del self._reused  # the mapping has a descriptor of its own
