"""From an image file to its rows: decode, split, batch, assemble. It knows of no cache."""

import asyncio
import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from mmstitch.errors import MmstitchError, SetupError
from mmstitch.media.image.decode import upright
from mmstitch.media.image.pixels import BYTES_PER_PIXEL, decoded_bytes
from mmstitch.media.intake import InspectedImage
from mmstitch.media.workers import jobs
from mmstitch.memory.arena import Allocate, allocate_on_heap
from mmstitch.models.model import Model
from mmstitch.runtime.budget import Budget
from mmstitch.runtime.hardware import choose_device, choose_dtype, describe_device
from mmstitch.runtime.priority import Priority, PrioritySemaphore, run_to_end
from mmstitch.runtime.small_jobs import SMALL_FILE_BYTES, SmallJobs
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.settings import PipelineSettings
from mmstitch.types.layout import Layout
from mmstitch.types.results import EmbeddingHeader
from mmstitch.types.video import VideoLayout
from mmstitch_encoder.fingerprint import fingerprint
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.resizing.device import choose_resize
from mmstitch_encoder.savings import decoding
from mmstitch_encoder.scheduling.batcher import Batcher
from mmstitch_encoder.tensors import empty_rows
from mmstitch_encoder.towers import load_tower
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.weights import SafetensorsFiles, TensorSource, Weights

logger = logging.getLogger(__name__)

# A CPU is fastest when a batch's activations stay in its caches; a GPU, when it is kept full.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 32768}
_LANES = {"cpu": 1, "cuda": 2}
_MIN_DECODERS = 2  # so that one costly file does not hold up all the others
_MAX_DECODERS = 16
_SMALL_PIXELS = 512 * 512
_SMALL_EMBEDDING_BYTES = 2**16  # copying this much costs less than handing it to a thread


class Pipeline:
    """The decoder, the batcher and the tower. Images decode while the tower runs earlier ones."""

    def __init__(
        self, model: Model, settings: PipelineSettings, source: TensorSource | None = None
    ) -> None:
        self.model = model
        self.device = choose_device(torch, settings.device)
        self.dtype = choose_dtype(torch, settings.dtype, self.device)
        logger.info("the tower runs on %s in %s", describe_device(torch, self.device), self.dtype)
        weights = Weights(
            source or SafetensorsFiles(model.checkpoint),
            torch.device(self.device),
            getattr(torch, self.dtype),
        )
        self.tower = load_tower(model, weights)
        self.fingerprint = fingerprint(model, self.tower, weights)
        self.batch_tokens = settings.batch_tokens or _BATCH_TOKENS[self.device]
        self.batcher = Batcher(self.tower.encode, self.batch_tokens, _LANES[self.device])
        self.decoders = min(max(torch.get_num_threads(), _MIN_DECODERS), _MAX_DECODERS)
        self._decode_slots = PrioritySemaphore(self.decoders, spare=1)
        self._decode_threads = ThreadPoolExecutor(self._decode_slots.max_holders, "decode")
        self._small_decodes = SmallJobs(self._decode_slots, self._decode_threads)
        self.max_decode_seconds = settings.max_decode_seconds
        self.resize = choose_resize(torch.device(self.device))
        self._decoded = Budget(
            settings.max_decoded_bytes, "bytes of decoded pixels", "decoded_bytes"
        )

    async def embed(self, upload: InspectedImage, layout: Layout) -> torch.Tensor:
        """An image's embedding, with no cache. `Encoder` takes these three steps one by one."""
        priority = Priority()
        pieces = await self.split(upload, layout, priority)
        rows = await self.batcher.encode(pieces, priority, Stopwatch())
        return await self.assemble(layout, rows)

    async def split(
        self, upload: InspectedImage, layout: Layout, priority: Priority
    ) -> list[Piece]:
        """Decode an image in a media worker, and then resize and cut it on a thread."""
        if not priority.is_live and _is_small(upload, layout):
            return await self._small_decodes.run(priority, lambda: self._split(upload, layout))
        async with (
            self._decode_slots.take(priority),
            self._decoded.wait(decoded_bytes(layout.size), priority.namespace),
        ):
            return await run_to_end(self._decode_threads, self._split, upload, layout)

    async def assemble(
        self, layout: Layout, rows: Sequence[torch.Tensor], allocate: Allocate = allocate_on_heap
    ) -> torch.Tensor:
        """The image's embedding: (rows, width), in a buffer from `allocate`."""
        if self.device == "cpu" and self.data_bytes(layout) <= _SMALL_EMBEDDING_BYTES:
            return self._assemble(layout, rows, allocate)
        return await asyncio.to_thread(self._assemble, layout, rows, allocate)

    def data_bytes(self, layout: Layout | VideoLayout) -> int:
        """The size of an image's or a video's embedding."""
        return layout.embedding_count * self.model.family.embedding_width * self.dtype.itemsize

    def fits(self, embedding: EmbeddingHeader, rows: int) -> bool:
        """Whether this tower could have made it, for an image or a tile of so many rows."""
        shape = (rows, self.model.family.embedding_width)
        return (embedding.dtype, embedding.shape) == (self.dtype, shape)

    def empty_embedding(self, layout: Layout | VideoLayout, allocate: Allocate) -> torch.Tensor:
        shape = (layout.embedding_count, self.model.family.embedding_width)
        return empty_rows(shape, getattr(torch, self.dtype), allocate)

    def require_finite(self, parts: Sequence[torch.Tensor]) -> None:
        """A NaN or an infinity shows in the extremes, which take one pass and no memory."""
        extremes = [extreme.item() for part in parts for extreme in part.aminmax()]
        if not all(map(math.isfinite, extremes)):
            raise MmstitchError(
                f"the tower gave values that are not finite in {self.dtype}; "
                "if the weights are sound, use a --dtype with more range"
            )

    def warm_up(self) -> None:
        """Run the largest batch there can be in each lane, so that too little memory shows now."""
        size = self.model.info.worst_case.size
        layout = self.model.family.geometry.layout(size)
        black = np.zeros((size.height, size.width, BYTES_PER_PIXEL), np.uint8)
        pieces = self.tower.split(Picture(black, self.resize), layout)
        largest = max(pieces, key=lambda piece: piece.patches)
        batch = [largest] * max(1, self.batch_tokens // largest.patches)
        encode = torch.inference_mode()(self.tower.encode)
        try:
            list(self.batcher.threads.map(encode, [batch] * _LANES[self.device]))
        except torch.OutOfMemoryError:
            raise SetupError(
                f"the {self.device} device has too little memory for batches of "
                f"{self.batch_tokens} tokens (--batch-tokens) or for an image of {size}"
            ) from None

    def _split(self, upload: InspectedImage, layout: Layout) -> list[Piece]:
        assert upload.data is not None
        with decoding():
            with jobs.decode(upload.data, upload.header, self.max_decode_seconds) as buffer:
                picture = Picture(upright(buffer, upload.header), self.resize)
                pieces = self.tower.split(picture, layout)  # copies, which outlive the buffer
            return [piece.hashed() for piece in pieces] if len(pieces) > 1 else pieces

    def _assemble(
        self, layout: Layout, rows: Sequence[torch.Tensor], allocate: Allocate
    ) -> torch.Tensor:
        embedding = self.empty_embedding(layout, allocate)
        self.tower.assemble(layout, rows, out=embedding)
        self.require_finite([*rows, *self.tower.separators.values()])
        return embedding


def _is_small(upload: InspectedImage, layout: Layout) -> bool:
    """Whether decoding and resizing it take a few milliseconds, and next to no memory."""
    pixels = max(layout.size.pixels, layout.canvas.pixels)
    return len(upload.data or b"") <= SMALL_FILE_BYTES and pixels <= _SMALL_PIXELS
