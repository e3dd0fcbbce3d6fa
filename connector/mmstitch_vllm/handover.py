"""How rows get from vLLM's scheduler into its workers' encoder caches.

Neither end copies them. With shared memory, a step's message holds only where the rows are. Each
worker returns the lease when it has finished with that memory, which may then be reused.
"""

import itertools
import logging
import mmap
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch

from mmstitch.memory.arena import Arena
from mmstitch.types.results import Dtype
from mmstitch_vllm.loads import ItemRows
from mmstitch_vllm.shared_memory import SharedMemory, attach

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SharedRows:
    """Where an item's rows are in the shared memory."""

    lease: int
    offset: int
    dtype: Dtype
    shape: tuple[int, int]


# Rows outside the shared memory go as a tensor, whose bytes vLLM sends out of band.
RowsHandle = SharedRows | torch.Tensor


@dataclass
class _Lease:
    workers_left: int
    data: memoryview = field(repr=False)  # while this view lives, the arena does not reuse it


class RowSender:
    """The scheduler's end: packs an item's rows for the workers, and tracks their leases."""

    def __init__(self, size_bytes: int, local_workers: int | None) -> None:
        """`local_workers` is how many workers take each item, if all are on this machine."""
        self._workers = local_workers or 0
        self._leases: dict[int, _Lease] = {}
        self._lease_numbers = itertools.count()
        shared = _try_to_share(size_bytes) if local_workers else None
        self.shared_path = shared.path if shared else None
        self.arena = Arena(shared.mapping) if shared else Arena.private(size_bytes)

    def pack(self, rows: ItemRows) -> RowsHandle:
        offset = self.arena.offset_of(rows.data) if self.shared_path else None
        if offset is None:
            return _as_tensor(rows.data, rows.dtype, rows.shape)
        number = next(self._lease_numbers)
        self._leases[number] = _Lease(self._workers, rows.data)
        return SharedRows(number, offset, rows.dtype, rows.shape)

    def release_leases(self, leases: Iterable[int]) -> None:
        """Each number is one worker's return of that lease."""
        for number in leases:
            lease = self._leases[number]
            lease.workers_left -= 1
            if not lease.workers_left:
                del self._leases[number]


class RowReceiver:
    """A worker's end: turns a handle into a tensor on its device, and returns its lease."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype
        self._mapping: mmap.mmap | None = None
        self._finished_leases: deque[int] = deque()
        self._copies: deque[tuple[torch.cuda.Event, torch.Tensor]] = deque()  # with their sources

    def attach(self, shared_path: str) -> None:
        """Map the scheduler's memory. Only the first call does anything."""
        if self._mapping is None:
            self._mapping = attach(shared_path)
            if self._device.type == "cuda":
                _pin(self._mapping)

    def unpack(self, handle: RowsHandle) -> torch.Tensor:
        """The rows on the worker's device. On a CPU, that is a view of the scheduler's memory."""
        rows = self._view(handle) if isinstance(handle, SharedRows) else handle
        if self._device.type != "cuda":
            return rows.to(self._device, self._dtype)
        # From pinned memory the copy is queued like a kernel, so its source must outlive it.
        on_device = rows.to(self._device, non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()
        self._copies.append((copied, rows))
        return on_device.to(self._dtype)

    def take_finished_leases(self) -> list[int]:
        """Those whose memory this worker will not read again."""
        while self._copies and self._copies[0][0].query():
            self._copies.popleft()
        return [self._finished_leases.popleft() for _ in range(len(self._finished_leases))]

    def _view(self, rows: SharedRows) -> torch.Tensor:
        assert self._mapping is not None
        size = rows.shape[0] * rows.shape[1] * rows.dtype.itemsize
        block = np.frombuffer(self._mapping, np.uint8, size, rows.offset)
        # Every tensor that views the block keeps it alive, in vLLM's encoder cache or elsewhere.
        weakref.finalize(block, self._finished_leases.append, rows.lease)
        return _as_tensor(block.data, rows.dtype, rows.shape)


def _as_tensor(data: memoryview, dtype: Dtype, shape: tuple[int, int]) -> torch.Tensor:
    return torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape)


def _try_to_share(size_bytes: int) -> SharedMemory | None:
    try:
        return SharedMemory(size_bytes)
    except OSError as error:
        logger.warning("sending rows to the workers as tensors: no shared memory, as %s", error)
        return None


def _pin(mapping: mmap.mmap) -> None:
    """Let the GPU read the memory directly. Without that, a copy blocks the worker meanwhile."""
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    status = torch.cuda.cudart().cudaHostRegister(address, len(mapping), 0)
    if int(status) != 0:
        logger.warning("cannot pin the connector's memory (CUDA error %d)", int(status))
        # CUDA reports an error once more, at the next kernel launch. Let that one be ours.
        with suppress(RuntimeError):
            torch.zeros(1, device="cuda").add_(1)
