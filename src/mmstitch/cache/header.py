"""An entry's header as JSON, and its checksum, which Redis and the store share.

docs/cache.md is the specification.
"""

import json
import math
from dataclasses import asdict, astuple
from typing import Literal

import xxhash
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from mmstitch.cache.entry import CorruptEntryError, EncodeCost, EntryHeader
from mmstitch.cache.keys import FORMAT_VERSION, Key
from mmstitch.types.layout import Size
from mmstitch.types.results import Dtype, EmbeddingHeader
from mmstitch.types.video import VideoInfo


class _StoredHeader(BaseModel):
    version: Literal[1]
    sha256: str
    dtype: Dtype
    shape: tuple[NonNegativeInt, PositiveInt]
    image_size: tuple[PositiveInt, PositiveInt]  # width, height
    has_more_frames: bool
    tiles: tuple[str, ...]
    video: VideoInfo | None = None
    cost: EncodeCost | None = None


def header_to_json(header: EntryHeader, **tier_fields: object) -> bytes:
    """`tier_fields` are those that only one tier has."""
    embedding = header.embedding
    values = {
        "version": FORMAT_VERSION,
        "sha256": embedding.sha256,
        "dtype": embedding.dtype,
        "shape": embedding.shape,
        "image_size": embedding.image_size,
        "has_more_frames": header.has_more_frames,
        "tiles": header.tiles,
        **tier_fields,
    }
    if header.video:
        values["video"] = asdict(header.video)
    if header.cost:
        values["cost"] = asdict(header.cost)
    return json.dumps(values).encode()


def header_from_json(key: Key, text: bytes | None) -> EntryHeader:
    """Raises CorruptEntryError unless it describes this key's image."""
    try:
        stored = _StoredHeader.model_validate_json(text or b"")
    except ValidationError:
        raise CorruptEntryError("its header is missing or unreadable") from None
    if stored.video and not stored.video.is_sound:
        raise CorruptEntryError("its video has no length, rate or size")
    if stored.cost and not all(0 <= seconds < math.inf for seconds in astuple(stored.cost)):
        raise CorruptEntryError("its cost is not a time")
    if stored.sha256 != key.sha256:
        raise CorruptEntryError("it belongs to another image")
    embedding = EmbeddingHeader(
        sha256=key.sha256,
        image_size=Size(*stored.image_size),
        dtype=stored.dtype,
        shape=stored.shape,
        cache_key=str(key),
    )
    return EntryHeader(embedding, stored.has_more_frames, stored.tiles, stored.video, stored.cost)


def start_checksum(header_json: bytes) -> xxhash.xxh3_128:
    """The checksum covers the header's bytes, then the values."""
    return xxhash.xxh3_128(header_json)
