"""An entry as the fields of a Redis hash. docs/cache.md is the specification."""

from mmstitch.cache.entry import CorruptEntryError, Entry, EntryHeader
from mmstitch.cache.header import header_from_json, header_to_json, start_checksum
from mmstitch.cache.keys import Key

HEADER_FIELD = b"header"
CHECKSUM_FIELD = b"xxh3_128"
# With Redis's own few bytes, a value of exactly 1 MiB would take a 1.25 MiB allocation.
CHUNK_BYTES = 2**20 - 64
_STRING_OVERHEAD_BYTES = 12
_ENTRY_OVERHEAD_BYTES = 1024  # the key, the header and Redis's tables


def chunk_field(index: int) -> bytes:
    return b"%d" % index


def chunk_count(data_bytes: int) -> int:
    return _divide_rounding_up(data_bytes, CHUNK_BYTES)


def field_count(header: EntryHeader) -> int:
    return len([HEADER_FIELD, CHECKSUM_FIELD]) + chunk_count(header.embedding.byte_count)


def split_chunks(data: memoryview) -> list[memoryview]:
    """A view of `data` for each chunk field."""
    return [data[start : start + CHUNK_BYTES] for start in range(0, len(data), CHUNK_BYTES)]


def pack(entry: Entry) -> dict[bytes, bytes | memoryview]:
    """The fields of an entry's hash. The values are not copied."""
    chunks = split_chunks(entry.data)
    header_field = header_to_json(entry.header, chunks=len(chunks))
    checksum = start_checksum(header_field)
    checksum.update(entry.data)
    return {
        HEADER_FIELD: header_field,
        CHECKSUM_FIELD: checksum.hexdigest().encode(),
        **{chunk_field(index): chunk for index, chunk in enumerate(chunks)},
    }


def parse_header(key: Key, header_field: bytes | None, fields_in_hash: int) -> EntryHeader:
    """Raises CorruptEntryError unless it describes this key's image, and a hash of that length."""
    header = header_from_json(key, header_field)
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
