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

from mmstitch.runtime.priority import Priority
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.runtime.supervision import report_failure
from mmstitch.runtime.telemetry.tracing import span_if_traced
from mmstitch_encoder.metrics import BATCH_FILL, TOWER_SECONDS
from mmstitch_encoder.savings import add_tower_seconds
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.transfers import device_fault, use_own_stream

logger = logging.getLogger(__name__)

Encode = Callable[[Sequence[Piece]], list[torch.Tensor]]


@dataclass(eq=False)
class _QueuedImage:
    """One image's pieces, on their way through the tower."""

    pieces: Sequence[Piece]
    waiting: deque[int]  # the indexes of those that are in no batch yet
    rows: dict[int, torch.Tensor]  # by index, for those that are finished
    done: asyncio.Future[None]
    priority: Priority
    tower_seconds: float = 0  # of the batches that it was in
    own_seconds: float = 0  # its share of those, by its tokens


class _BatchItem(NamedTuple):
    """A piece to encode, and every (image, index) that waits for a piece with these pixels."""

    piece: Piece
    places: list[tuple[_QueuedImage, int]]

    @property
    def is_awaited(self) -> bool:
        return any(not image.done.done() for image, _ in self.places)


class Batcher:
    """The dynamic batcher. No timer holds a batch open: it gathers while the tower is busy.

    Each lane runs one batch at a time. On a GPU, one lane's copies overlap another's kernels.
    """

    def __init__(self, encode: Encode, batch_tokens: int, lanes: int = 1) -> None:
        self._encode = torch.inference_mode()(encode)
        self._batch_tokens = batch_tokens
        self._lanes = lanes
        self._queue: list[_QueuedImage] = []
        self.threads = ThreadPoolExecutor(lanes, "tower", initializer=use_own_stream)
        self._free_lanes = asyncio.Semaphore(lanes)
        self._taking = asyncio.Lock()  # or two batches could each hold half the lanes they need
        self._runners: list[asyncio.Task[None]] = []
        self._tokens_served: dict[str, int] = {}  # by namespace, for those that have work waiting

    @property
    def waiting(self) -> int:
        """How many images have pieces that have not started."""
        return sum(bool(image.waiting) for image in self._queue)

    async def encode(
        self, pieces: Sequence[Piece], priority: Priority, watch: Stopwatch
    ) -> list[torch.Tensor]:
        """The rows of each piece. Cancelling drops those that have not started."""
        if not pieces:
            return []
        done = asyncio.get_running_loop().create_future()
        image = _QueuedImage(
            pieces=pieces, waiting=deque(range(len(pieces))), rows={}, done=done, priority=priority
        )
        self._queue.append(image)
        self._runners = [runner for runner in self._runners if not runner.done()]
        while len(self._runners) < self._lanes:
            self._runners.append(asyncio.create_task(self._run(), context=Context()))
        start = time.perf_counter()
        try:
            with span_if_traced("tower"):
                await image.done
        finally:
            image.waiting.clear()
        seconds = time.perf_counter() - start
        watch.add("queue", max(0, seconds - image.tower_seconds))
        watch.add("tower", min(seconds, image.tower_seconds))
        add_tower_seconds(image.own_seconds / self._lanes)
        return [image.rows[index] for index in range(len(pieces))]

    async def _run(self) -> None:
        while batch := self._next_batch():
            BATCH_FILL.observe(sum(item.piece.patches for item in batch) / self._batch_tokens)
            start = time.perf_counter()
            try:
                await self._run_batch(batch)
            except Exception as error:  # or this batch's images, and all behind it, would hang
                report_failure("batcher")
                for item in batch:
                    await _fail(item, error)
            TOWER_SECONDS.inc((time.perf_counter() - start) / self._lanes)

    def _next_batch(self) -> list[_BatchItem]:
        """The pieces that fit, each from the namespace that has had the fewest tokens.

        Within a namespace the oldest image goes first. One piece over the budget goes alone.
        """
        queues = self._queues_by_namespace()
        # A namespace that joins starts level with the others: being idle earns it no lead.
        served = self._tokens_served
        level = min((served[name] for name in queues if name in served), default=0)
        served = self._tokens_served = {name: served.get(name, level) for name in queues}

        batch: dict[str | Piece, _BatchItem] = {}
        tokens = 0
        while queues:
            namespace = min(queues, key=served.__getitem__)
            image = queues[namespace][0]
            piece = image.pieces[image.waiting[0]]
            dedup_key = piece.sha256 or piece  # equal tiles are encoded once
            if dedup_key not in batch:
                tokens += piece.patches
                if batch and tokens > self._batch_tokens:
                    break
                batch[dedup_key] = _BatchItem(piece, [])
                served[namespace] += piece.patches
            batch[dedup_key].places.append((image, image.waiting.popleft()))
            if not image.waiting:
                queues[namespace].popleft()
            if not queues[namespace]:
                del queues[namespace]
        return list(batch.values())

    def _queues_by_namespace(self) -> dict[str, deque[_QueuedImage]]:
        """The images that may go into the next batch, oldest first.

        Warming gets no place while live work waits, not even spare room: that would slow the batch.
        """
        self._queue = [image for image in self._queue if image.waiting and not image.done.done()]
        live = [image for image in self._queue if image.priority.is_live]
        queues: dict[str, deque[_QueuedImage]] = {}
        for image in live or self._queue:
            queues.setdefault(image.priority.namespace, deque()).append(image)
        return queues

    async def _run_batch(self, batch: Sequence[_BatchItem], lanes: int = 1) -> None:
        """Run a batch. One that fails is halved, so that a bad piece fails only its image.

        A lone piece gets a last try with all the lanes: another lane may have held the memory.
        """
        batch = [item for item in batch if item.is_awaited]
        if not batch:
            return
        start = time.perf_counter()
        try:
            rows = await self._on_device([item.piece for item in batch], lanes)
        except Exception as error:
            logger.warning("a batch of %d pieces failed: %r", len(batch), error)
            traceback.clear_frames(error.__traceback__)  # they hold the batch's tensors
            if len(batch) > 1:
                half = len(batch) // 2
                await self._run_batch(batch[:half])
                await self._run_batch(batch[half:])
            elif lanes < self._lanes:
                await self._run_batch(batch, self._lanes)
            else:
                await _fail(batch[0], error)
        else:
            _deliver(batch, rows, time.perf_counter() - start)

    async def _on_device(self, pieces: Sequence[Piece], lanes: int) -> list[torch.Tensor]:
        async with AsyncExitStack() as held:
            async with self._taking:
                for _ in range(lanes):
                    await held.enter_async_context(self._free_lanes)
            return await asyncio.wrap_future(self.threads.submit(self._encode, pieces))


def _deliver(batch: Sequence[_BatchItem], rows: Sequence[torch.Tensor], seconds: float) -> None:
    """Give each piece's rows to its images, and finish the images that now have all of theirs."""
    images = set()
    seconds_per_token = seconds / sum(item.piece.patches for item in batch)
    for item, piece_rows in zip(batch, rows, strict=True):
        for image, index in item.places:
            image.rows[index] = piece_rows
            image.own_seconds += seconds_per_token * item.piece.patches
            images.add(image)
    for image in images:
        image.tower_seconds += seconds
        if len(image.rows) == len(image.pieces) and not image.done.done():
            image.done.set_result(None)


async def _fail(item: _BatchItem, error: Exception) -> None:
    """Fail the images of a piece that cannot be encoded. If the device is at fault, exit."""
    if fault := await asyncio.to_thread(device_fault):
        # Only a restart mends it, and until we are gone the gateway tries no other encoder.
        logger.critical("exiting, because the device has failed: %s", fault)
        os._exit(1)
    for image, _ in item.places:
        if not image.done.done():
            image.done.set_exception(error)
