"""From a video file to its rows. It knows of no cache.

Frames are decoded, resized and encoded as a stream, so only the embedding grows with a video's
length. The decoder runs ahead of the tower by at most one batch.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice

import torch

from mmstitch.errors import SetupError, UnsupportedError
from mmstitch.media.workers import video_jobs
from mmstitch.memory.arena import Allocate, allocate_on_heap
from mmstitch.models.video_variants import VideoVariant
from mmstitch.runtime.priority import Priority, PrioritySemaphore, run_to_end
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.types.video import VideoLayout, VideoPlan
from mmstitch_encoder.fingerprint import video_fingerprint
from mmstitch_encoder.pipeline import Pipeline
from mmstitch_encoder.resizing.frames import check_resample, resize_frame
from mmstitch_encoder.savings import decoding
from mmstitch_encoder.towers.nn.patches import PixelConfig
from mmstitch_encoder.towers.piece import Piece

# Gives each piece's rows.
EncodePieces = Callable[[Sequence[Piece]], Awaitable[list[torch.Tensor]]]

_CORES_PER_DECODER = 2  # a video's decoder has threads of its own
_MIN_DECODERS = 2  # one for live requests, and one that warming may take


class VideoPipeline:
    """The video decoders in front of a pipeline's tower. They take no slot from its images."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        decoders = max(pipeline.decoders // _CORES_PER_DECODER, _MIN_DECODERS)
        # A video keeps its decoder while it waits for the tower, where warming waits the longest.
        self._slots = PrioritySemaphore(decoders, spare=1, max_warming=decoders // 2)
        self._threads = ThreadPoolExecutor(self._slots.max_holders, "frames")

    def fingerprint(self, variant: VideoVariant) -> str:
        """Raises UnsupportedError if this checkpoint's frames cannot be resized exactly."""
        return video_fingerprint(self._pipeline.fingerprint, variant, self._pixel_config)

    async def embed(self, file: bytes, layout: VideoLayout) -> torch.Tensor:
        """A video's embedding, with no cache."""
        priority = Priority()
        watch = Stopwatch()
        encode = partial(self._pipeline.batcher.encode, priority=priority, watch=watch)
        return await self.embed_with(encode, file, layout, priority, watch)

    async def embed_with(
        self,
        encode: EncodePieces,
        file: bytes,
        layout: VideoLayout,
        priority: Priority,
        watch: Stopwatch,
        allocate: Allocate = allocate_on_heap,
    ) -> torch.Tensor:
        """A video's embedding: (rows, width). `encode` sees each distinct piece once."""
        embedding = self._pipeline.empty_embedding(layout, allocate)
        places = iter(embedding.chunk(layout.pieces))
        known: dict[str | None, torch.Tensor] = {}  # rows by their piece's hash
        async with aclosing(self._batches(file, layout, priority, watch)) as batches:
            async for batch in batches:
                new = {piece.sha256: piece for piece in batch if piece.sha256 not in known}
                known |= zip(new, await encode(list(new.values())), strict=True)
                rows = [known[piece.sha256] for piece in batch]
                own_places = list(islice(places, len(batch)))
                await asyncio.to_thread(self._place, rows, own_places)
                # The copies, so that the batch's own memory is free.
                known |= zip((piece.sha256 for piece in batch), own_places, strict=True)
        return embedding

    @cached_property
    def _pixel_config(self) -> PixelConfig:
        """Read when the first video comes: a fault in it must not keep images from being served."""
        pipeline = self._pipeline
        try:
            config = pipeline.model.checkpoint.parse_video_config(pipeline.tower.video_pixel_config)
            check_resample(config.resample)
        except SetupError as error:
            raise UnsupportedError(f"this encoder takes no video: {error}") from None
        return config

    async def _batches(
        self, file: bytes, layout: VideoLayout, priority: Priority, watch: Stopwatch
    ) -> AsyncGenerator[list[Piece]]:
        """The pieces in order. Each list has all that were decoded since the one before."""
        room = max(1, self._pipeline.batch_tokens * layout.pieces // layout.patches)
        decoded: asyncio.Queue[Piece | Exception] = asyncio.Queue(room)
        decoder = asyncio.create_task(self._decode(file, layout.plan, priority, decoded))
        remaining = layout.pieces
        try:
            while remaining:
                with watch.stage("decode"):
                    items = [await decoded.get()]
                items += [decoded.get_nowait() for _ in range(decoded.qsize())]
                if isinstance(items[-1], Exception):
                    raise items[-1]
                remaining -= len(items)
                yield [item for item in items if isinstance(item, Piece)]
        finally:
            if remaining:
                decoder.cancel()
            await asyncio.wait([decoder])

    async def _decode(
        self,
        file: bytes,
        plan: VideoPlan,
        priority: Priority,
        decoded: asyncio.Queue[Piece | Exception],
    ) -> None:
        """Put each piece into `decoded`. An error goes there too, and is the last item."""
        try:
            async with self._slots.take(priority):
                with closing(self._pieces(file, plan)) as pieces:
                    while piece := await self._next_piece(pieces):
                        await decoded.put(piece)
        except Exception as error:
            await decoded.put(error)

    async def _next_piece(self, pieces: Generator[Piece]) -> Piece | None:
        with decoding():
            return await run_to_end(self._threads, _next_or_none, pieces)

    def _pieces(self, file: bytes, plan: VideoPlan) -> Generator[Piece]:
        config = self._pixel_config
        sizes = [size for size in (plan.first_resize, plan.canvas) if size]
        indices = [index for piece in plan.pieces for index in piece]
        seconds = self._pipeline.max_decode_seconds
        with video_jobs.decode(file, plan.video, indices, seconds) as frames:
            resized = (resize_frame(frame, sizes, config.resample) for frame in frames)
            while fused := list(islice(resized, plan.frames_per_piece)):
                piece = self._pipeline.tower.piece(torch.cat(fused, dim=2))
                yield replace(piece, normalization=config.normalization).hashed()

    def _place(self, rows: Sequence[torch.Tensor], places: Sequence[torch.Tensor]) -> None:
        self._pipeline.require_finite(rows)
        for piece_rows, place in zip(rows, places, strict=True):
            place.copy_(piece_rows)


def _next_or_none(pieces: Generator[Piece]) -> Piece | None:
    return next(pieces, None)
