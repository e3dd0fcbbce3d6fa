"""An entry as the fields of a Redis hash. docs/cache.md is the specification."""

import json
from dataclasses import asdict
from typing import Literal

import xxhash
from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError

from mmstitch.cache.entry import CorruptEntryError, Entry, EntryHeader
from mmstitch.cache.keys import FORMAT_VERSION, Key
from mmstitch.types.layout import Size
from mmstitch.types.results import Dtype, EmbeddingHeader
from mmstitch.types.video import VideoInfo

HEADER_FIELD = b"header"
CHECKSUM_FIELD = b"xxh3_128"
# With Redis's own few bytes, a value of exactly 1 MiB would take a 1.25 MiB allocation.
CHUNK_BYTES = 2**20 - 64
_STRING_OVERHEAD_BYTES = 12
_ENTRY_OVERHEAD_BYTES = 1024  # the key, the header and Redis's tables


class _HeaderField(BaseModel):
    """The JSON in an entry's header field."""

    version: Literal[1]
    sha256: str
    dtype: Dtype
    shape: tuple[NonNegativeInt, PositiveInt]
    image_size: tuple[PositiveInt, PositiveInt]  # width, height
    has_more_frames: bool
    tiles: tuple[str, ...]
    chunks: NonNegativeInt
    video: VideoInfo | None = None


def chunk_field(index: int) -> bytes:
    return b"%d" % index


def chunk_count(data_bytes: int) -> int:
    return _divide_rounding_up(data_bytes, CHUNK_BYTES)


def field_count(header: EntryHeader) -> int:
    return len([HEADER_FIELD, CHECKSUM_FIELD]) + chunk_count(header.embedding.byte_count)


def split_chunks(data: memoryview) -> list[memoryview]:
    """A view of `data` for each chunk field."""
    return [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]


def start_checksum(header_field: bytes) -> xxhash.xxh3_128:
    """The checksum covers the header's bytes, then the values."""
    return xxhash.xxh3_128(header_field)


def pack(entry: Entry) -> dict[bytes, bytes | memoryview]:
    """The fields of an entry's hash. The values are not copied."""
    embedding = entry.header.embedding
    chunks = split_chunks(entry.data)
    header = {
        "version": FORMAT_VERSION,
        "sha256": embedding.sha256,
        "dtype": embedding.dtype,
        "shape": embedding.shape,
        "image_size": embedding.image_size,
        "has_more_frames": entry.header.has_more_frames,
        "tiles": entry.header.tiles,
        "chunks": len(chunks),
    }
    if entry.header.video:
        header["video"] = asdict(entry.header.video)
    header_field = json.dumps(header).encode()
    checksum = start_checksum(header_field)
    checksum.update(entry.data)
    return {
        HEADER_FIELD: header_field,
        CHECKSUM_FIELD: checksum.hexdigest().encode(),
        **{chunk_field(index): chunk for index, chunk in enumerate(chunks)},
    }


def parse_header(key: Key, header_field: bytes | None, fields_in_hash: int) -> EntryHeader:
    """Raises CorruptEntryError unless it describes this key's image, and a hash of that length."""
    try:
        stored = _HeaderField.model_validate_json(header_field or b"")
    except ValidationError:
        raise CorruptEntryError("its header is missing or unreadable") from None
    if stored.video and not stored.video.is_sound:
        raise CorruptEntryError("its video has no length, rate or size")
    if stored.sha256 != key.sha256:
        raise CorruptEntryError("it belongs to another image")
    embedding = EmbeddingHeader(
        sha256=key.sha256,
        image_size=Size(*stored.image_size),
        dtype=stored.dtype,
        shape=stored.shape,
        cache_key=str(key),
    )
    header = EntryHeader(embedding, stored.has_more_frames, stored.tiles, stored.video)
    # This also keeps a damaged shape from deciding how much memory a reader takes.
    if field_count(header) != fields_in_hash:
        raise CorruptEntryError("its fields do not match its shape")
    return header


def redis_bytes(data_bytes: int) -> int:
    """About how much Redis memory an entry takes. jemalloc has four sizes to each doubling."""
    full_chunks, rest = divmod(data_bytes, CHUNK_BYTES)
    last_chunk = rest + _STRING_OVERHEAD_BYTES
    size_step = 1 << max(0, last_chunk.bit_length() - 3)
    last_allocation = _divide_rounding_up(last_chunk, size_step) * size_step
    return full_chunks * 2**20 + last_allocation + _ENTRY_OVERHEAD_BYTES


def _divide_rounding_up(amount: int, step: int) -> int:
    # In integers, because a damaged header's shape may be too large for a float.
    return (amount + step - 1) // step
