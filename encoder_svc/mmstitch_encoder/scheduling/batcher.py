"""Runs the tower on batches of pieces, mixed from all requests, under a token budget."""

import asyncio
import logging
import os
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from contextvars import Context
from dataclasses import dataclass
from typing import NamedTuple

import torch

from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.runtime.telemetry.tracing import span
from mmstitch_encoder.metrics import BATCH_FILL, TOWER_SECONDS
from mmstitch_encoder.scheduling.priority import Priority
from mmstitch_encoder.towers.base import Piece
from mmstitch_encoder.towers.transfers import device_fault, use_own_stream

logger = logging.getLogger(__name__)

Encode = Callable[[Sequence[Piece]], list[torch.Tensor]]


@dataclass(eq=False)
class _Job:
    """One image's pieces."""

    pieces: Sequence[Piece]
    waiting: deque[int]
    rows: dict[int, torch.Tensor]
    done: asyncio.Future[None]
    priority: Priority
    tower_seconds: float = 0


class _Work(NamedTuple):
    """A piece to encode, and each place where it, or one with the same pixels, is awaited."""

    piece: Piece
    places: list[tuple[_Job, int]]


class Batcher:
    """No timer holds a batch open: the next one gathers while the tower is busy.

    Each lane runs one batch at a time. On a GPU, one lane's copies overlap another's kernels.
    """

    def __init__(self, encode: Encode, batch_tokens: int, lanes: int = 1) -> None:
        self._encode = torch.inference_mode()(encode)
        self._batch_tokens, self._lanes = batch_tokens, lanes
        self._queue: list[_Job] = []
        self.threads = ThreadPoolExecutor(lanes, "tower", initializer=use_own_stream)
        self._free_lanes, self._taking = asyncio.Semaphore(lanes), asyncio.Lock()
        self._runners: list[asyncio.Task[None]] = []

    @property
    def waiting(self) -> int:
        """How many images have pieces that have not started."""
        return sum(bool(job.waiting) for job in self._queue)

    async def encode(
        self, pieces: Sequence[Piece], priority: Priority, watch: Stopwatch
    ) -> list[torch.Tensor]:
        """The rows of each piece. Cancelling drops those that have not started."""
        if not pieces:
            return []
        done = asyncio.get_running_loop().create_future()
        job = _Job(pieces, deque(range(len(pieces))), {}, done, priority)
        self._queue.append(job)
        self._runners = [runner for runner in self._runners if not runner.done()]
        while len(self._runners) < self._lanes:
            self._runners.append(asyncio.create_task(self._run(), context=Context()))
        start = time.perf_counter()
        try:
            with span("tower"):
                await job.done
        finally:
            job.waiting.clear()
        seconds = time.perf_counter() - start
        watch.add("queue", max(0, seconds - job.tower_seconds))
        watch.add("tower", min(seconds, job.tower_seconds))
        return [job.rows[index] for index in range(len(pieces))]

    async def _run(self) -> None:
        while batch := self._next_batch():
            BATCH_FILL.observe(sum(work.piece.patches for work in batch) / self._batch_tokens)
            start = time.perf_counter()
            await self._run_batch(batch)
            TOWER_SECONDS.inc((time.perf_counter() - start) / self._lanes)

    def _next_batch(self) -> list[_Work]:
        """The oldest pieces that fit. One piece that is over the budget goes alone.

        Warming gets no place while live work waits, not even spare room: that would slow the batch.
        """
        self._queue = [job for job in self._queue if job.waiting and not job.done.done()]
        batch: dict[str | Piece, _Work] = {}
        tokens = 0
        for job in [job for job in self._queue if job.priority.is_live] or self._queue:
            while job.waiting:
                piece = job.pieces[job.waiting[0]]
                if (same := piece.sha256 or piece) not in batch:
                    tokens += piece.patches
                    if batch and tokens > self._batch_tokens:
                        return list(batch.values())
                    batch[same] = _Work(piece, [])
                batch[same].places.append((job, job.waiting.popleft()))
        return list(batch.values())

    async def _run_batch(self, batch: Sequence[_Work], lanes: int = 1) -> None:
        """A batch that fails is halved, so a bad piece or a lack of memory fails one image.

        A lone piece gets a last try with all the lanes: another may have held the memory.
        """
        batch = [work for work in batch if not all(job.done.done() for job, _ in work.places)]
        if not batch:
            return
        start, pieces = time.perf_counter(), [work.piece for work in batch]
        jobs = {job for work in batch for job, _ in work.places}
        try:
            rows = await self._on_device(pieces, lanes)
        except Exception as error:
            logger.warning("a batch of %d pieces failed: %r", len(batch), error)
            traceback.clear_frames(error.__traceback__)  # they hold the batch's tensors
            if len(batch) == 1 and lanes == self._lanes:
                if fault := await asyncio.to_thread(device_fault):
                    # Only a restart mends it, and until we are gone the gateway tries no other.
                    logger.critical("exiting, because the device has failed: %s", fault)
                    os._exit(1)
                for job in [job for job in jobs if not job.done.done()]:
                    job.done.set_exception(error)
                return
        else:
            for work, piece_rows in zip(batch, rows, strict=True):
                for job, index in work.places:
                    job.rows[index] = piece_rows
            for job in jobs:
                job.tower_seconds += time.perf_counter() - start
                if len(job.rows) == len(job.pieces) and not job.done.done():
                    job.done.set_result(None)
            return
        if len(batch) == 1:
            await self._run_batch(batch, self._lanes)
        else:
            await self._run_batch(batch[: len(batch) // 2])
            await self._run_batch(batch[len(batch) // 2 :])

    async def _on_device(self, pieces: Sequence[Piece], lanes: int) -> list[torch.Tensor]:
        async with AsyncExitStack() as held:
            async with self._taking:
                for _ in range(lanes):
                    await held.enter_async_context(self._free_lanes)
            return await asyncio.wrap_future(self.threads.submit(self._encode, pieces))
