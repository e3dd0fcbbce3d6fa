"""Encodes only those pieces of an image or a video that are not known from an earlier one.

A piece's rows depend on its pixels alone, so a screenshot with one changed corner needs the tower
for that corner and for the view of the whole. A video's frames, or pairs, are its tiles.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.memory.arena import Allocate
from mmstitch.runtime.priority import Priority
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.settings import CacheSettings
from mmstitch.types.video import VideoLayout
from mmstitch_encoder.cache.tiered import TieredCache
from mmstitch_encoder.pipeline import Pipeline
from mmstitch_encoder.tensors import as_bytes, as_tensor, embedding_header, empty_rows
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.video_pipeline import VideoPipeline


@dataclass(frozen=True)
class EncodedPieces:
    """The rows of some pieces, and what it took to get them."""

    rows: list[torch.Tensor]  # each piece's; for a whole video, only its embedding
    encoded: int  # how many the tower ran
    hashes: tuple[str, ...] = ()  # of those that are, or will be, cached as tiles
    new_entries: Sequence[tuple[Key, Entry]] = ()  # to be cached, if the image turns out sound


class TileEncoder:
    """The tile cache in front of the batcher: only unknown pieces reach the tower."""

    def __init__(
        self,
        pipeline: Pipeline,
        videos: VideoPipeline,
        cache: TieredCache,
        allocate: Allocate,
        settings: CacheSettings,
    ) -> None:
        self._pipeline = pipeline
        self._videos = videos
        self._cache = cache
        self._allocate = allocate
        self._enabled = settings.tile_ttl_seconds > 0
        # A video's tiles are as large again as its entry, and both wait in the queue of writes.
        self._max_tiled_video_bytes = settings.max_pending_write_bytes // 2

    async def encode(
        self, image: Key, pieces: Sequence[Piece], priority: Priority, watch: Stopwatch
    ) -> EncodedPieces:
        """The rows of each of an image's pieces."""
        if len(pieces) == 1:  # a lone piece would repeat the image's entry
            return await self._encode_all(pieces, priority, watch)
        return await self._encode_unknown(image, pieces, priority, watch)

    async def encode_video(
        self, video: Key, file: bytes, layout: VideoLayout, priority: Priority, watch: Stopwatch
    ) -> EncodedPieces:
        """Decode a video, and encode its pieces as they come."""
        may_cache = self._pipeline.data_bytes(layout) <= self._max_tiled_video_bytes
        batches: list[EncodedPieces] = []

        async def encode(pieces: Sequence[Piece]) -> list[torch.Tensor]:
            batch = await self._encode_unknown(video, pieces, priority, watch, may_cache)
            batches.append(replace(batch, rows=[]))
            return batch.rows

        rows = await self._videos.embed_with(encode, file, layout, priority, watch, self._allocate)
        return EncodedPieces(
            rows=[rows],
            encoded=sum(batch.encoded for batch in batches),
            hashes=tuple(sha256 for batch in batches for sha256 in batch.hashes),
            new_entries=[entry for batch in batches for entry in batch.new_entries],
        )

    async def _encode_all(
        self, pieces: Sequence[Piece], priority: Priority, watch: Stopwatch
    ) -> EncodedPieces:
        rows = await self._pipeline.batcher.encode(pieces, priority, watch)
        return EncodedPieces(rows, encoded=len(pieces))

    async def _encode_unknown(
        self,
        image: Key,
        pieces: Sequence[Piece],
        priority: Priority,
        watch: Stopwatch,
        may_cache: bool = True,
    ) -> EncodedPieces:
        if not self._enabled:
            return await self._encode_all(pieces, priority, watch)
        keys = [image.tile(self._pipeline.fingerprint, str(piece.sha256)) for piece in pieces]
        distinct = dict(zip(keys, pieces, strict=True))  # blank margins are equal tiles
        with watch.stage("cache"):
            lookups = [self._find(key, piece, priority) for key, piece in distinct.items()]
            found = await asyncio.gather(*lookups)
        known = {key: entry for key, entry in zip(distinct, found, strict=True) if entry}
        missing = {key: piece for key, piece in distinct.items() if key not in known}
        new_rows = await self._pipeline.batcher.encode(list(missing.values()), priority, watch)

        rows = dict(zip(missing, new_rows, strict=True))
        rows |= {key: as_tensor(entry) for key, entry in known.items()}
        # Warming writes no tiles: they would expire before anyone edits these images.
        to_cache = missing if may_cache and priority.is_live else {}
        new_entries = await asyncio.to_thread(self._entries, to_cache, rows) if to_cache else []
        return EncodedPieces(
            rows=[rows[key] for key in keys],
            encoded=len(missing),
            hashes=tuple(key.sha256 for key in distinct if key in known or key in to_cache),
            new_entries=new_entries,
        )

    async def _find(self, key: Key, piece: Piece, priority: Priority) -> Entry | None:
        def fits(header: EntryHeader) -> bool:
            return self._pipeline.fits(header.embedding, self._pipeline.tower.row_count(piece))

        if entry := await self._cache.get_local(key):
            return entry
        # Warming seldom finds a tile, and headers are cheap: many share a round trip.
        if priority.is_live or await self._cache.has_shared(key):
            return await self._cache.get_shared(key, fits)
        return None

    def _entries(
        self, pieces: Mapping[Key, Piece], rows: Mapping[Key, torch.Tensor]
    ) -> list[tuple[Key, Entry]]:
        """A cache entry for each piece. Its rows are copied: a view would keep the whole batch."""
        entries = []
        for key, piece in pieces.items():
            own = empty_rows(rows[key].shape, rows[key].dtype, self._allocate)
            own.copy_(rows[key])
            header = EntryHeader(embedding_header(own, key, piece.size))
            entries.append((key, Entry(header, as_bytes(own))))
        return entries
