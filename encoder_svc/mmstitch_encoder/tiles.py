"""Encodes only those pieces of an image that are not known from an earlier one.

A piece's rows depend on its pixels alone, so a screenshot with one changed corner needs the tower
for that corner and for the view of the whole.
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.memory.arena import Allocate
from mmstitch.runtime.priority import Priority
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.types.results import EmbeddingHeader
from mmstitch_encoder.cache.tiered import TieredCache
from mmstitch_encoder.pipeline import Pipeline
from mmstitch_encoder.tensors import as_bytes, as_tensor, embedding_header, empty_rows
from mmstitch_encoder.towers.piece import Piece


@dataclass(frozen=True)
class EncodedPieces:
    """The rows of each of an image's pieces, and what it took to get them."""

    rows: list[torch.Tensor]
    encoded: int  # how many the tower ran
    hashes: tuple[str, ...] = ()  # of those that are, or will be, cached as tiles
    new_entries: Sequence[tuple[Key, Entry]] = ()  # to be cached, if the image turns out sound


class TileEncoder:
    """The tile cache in front of the batcher: only unknown pieces reach the tower."""

    def __init__(
        self, pipeline: Pipeline, cache: TieredCache, allocate: Allocate, enabled: bool
    ) -> None:
        self._pipeline = pipeline
        self._cache = cache
        self._allocate = allocate
        self._enabled = enabled

    async def encode(
        self, image: Key, pieces: Sequence[Piece], priority: Priority, watch: Stopwatch
    ) -> EncodedPieces:
        batcher = self._pipeline.batcher
        if not self._enabled or len(pieces) == 1:  # a lone piece would repeat the image's entry
            return EncodedPieces(await batcher.encode(pieces, priority, watch), len(pieces))

        keys = [image.tile(self._pipeline.fingerprint, str(piece.sha256)) for piece in pieces]
        distinct = dict(zip(keys, pieces, strict=True))  # blank margins are equal tiles
        with watch.stage("cache"):
            lookups = [self._find(key, piece) for key, piece in distinct.items()]
            found = await asyncio.gather(*lookups)
        known = {key: entry for key, entry in zip(distinct, found, strict=True) if entry}
        missing = {key: piece for key, piece in distinct.items() if key not in known}
        new_rows = await batcher.encode(list(missing.values()), priority, watch)

        rows = dict(zip(missing, new_rows, strict=True))
        rows |= {key: as_tensor(entry) for key, entry in known.items()}
        # Warming writes no tiles: they would expire before anyone edits these images.
        to_cache = missing if priority.is_live else {}
        new_entries = await asyncio.to_thread(self._entries, to_cache, rows)
        return EncodedPieces(
            rows=[rows[key] for key in keys],
            encoded=len(missing),
            hashes=tuple(key.sha256 for key in distinct if key in known or key in to_cache),
            new_entries=new_entries,
        )

    async def _find(self, key: Key, piece: Piece) -> Entry | None:
        def fits(embedding: EmbeddingHeader) -> bool:
            return self._pipeline.fits(embedding, self._pipeline.tower.row_count(piece))

        return await self._cache.get_local(key) or await self._cache.get_shared(key, fits)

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
