"""An entry as a safetensors file. docs/cache.md is the specification.

The safetensors library opens these files, but we do not use it for them. It can neither read from
a stream into a buffer of ours, nor write without first copying the values.
"""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from mmstitch.cache.direct import steps_of
from mmstitch.cache.entry import CorruptEntryError, Entry, EntryHeader
from mmstitch.cache.header import header_from_json, header_to_json, start_checksum
from mmstitch.cache.keys import Key
from mmstitch.memory.arena import Allocate
from mmstitch.types.results import Dtype, EmbeddingHeader

_LENGTH_BYTES = 8  # the file starts with the length of its JSON table
_MAX_TABLE_BYTES = 2**24
_ALIGNMENT = 64  # of the values, for those who map the file
_STEP_BYTES = 2**18  # a read this small is still in the CPU's cache for the checksum
_DTYPE_NAMES = {Dtype.FLOAT32: "F32", Dtype.FLOAT16: "F16", Dtype.BFLOAT16: "BF16"}


class _Metadata(BaseModel):
    header: str
    xxh3_128: str
    tower_fingerprint: str


class _Table(BaseModel):
    metadata: _Metadata = Field(alias="__metadata__")
    embedding: dict[str, Any]


@dataclass(frozen=True)
class Preamble:
    """What a file says before its values."""

    header: EntryHeader
    header_json: bytes
    checksum: str
    # The encoder's own. The key's differs for a video, or under a request's options.
    tower_fingerprint: str


def pack(entry: Entry, tower_fingerprint: str) -> list[bytes | memoryview]:
    """A file's parts, in order. The values are not copied."""
    header_json = header_to_json(entry.header)
    checksum = start_checksum(header_json)
    checksum.update(entry.data)
    metadata = _Metadata(
        header=header_json.decode(),
        xxh3_128=checksum.hexdigest(),
        tower_fingerprint=tower_fingerprint,
    )
    tensor = _describe_tensor(entry.header.embedding)
    table = json.dumps({"__metadata__": metadata.model_dump(), "embedding": tensor}).encode()
    table += b" " * (-(_LENGTH_BYTES + len(table)) % _ALIGNMENT)
    return [len(table).to_bytes(_LENGTH_BYTES, "little") + table, entry.data]


def read_preamble(key: Key, file: Any, file_bytes: int) -> Preamble:
    """Read up to the values. Raises CorruptEntryError unless the file has room for just those."""
    table_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if table_bytes > min(file_bytes, _MAX_TABLE_BYTES):
        raise CorruptEntryError("it is not a whole safetensors file")
    try:
        table = _Table.model_validate_json(file.read(table_bytes))
    except ValidationError:
        raise CorruptEntryError("its metadata is missing or unreadable") from None
    header_json = table.metadata.header.encode()
    header = header_from_json(key, header_json)
    # This also keeps a damaged shape from deciding how much memory a reader takes.
    if _LENGTH_BYTES + table_bytes + header.embedding.byte_count != file_bytes:
        raise CorruptEntryError("its length does not match its shape")
    if table.embedding != _describe_tensor(header.embedding):
        raise CorruptEntryError("its tensor does not match its header")
    return Preamble(header, header_json, table.metadata.xxh3_128, table.metadata.tower_fingerprint)


def read_entry(key: Key, file: Any, file_bytes: int, allocate: Allocate) -> Entry:
    """Raises CorruptEntryError unless the whole file is sound."""
    preamble = read_preamble(key, file, file_bytes)
    data = allocate(preamble.header.embedding.byte_count)
    checksum = start_checksum(preamble.header_json)
    for step in steps_of(data, _STEP_BYTES):
        filled = file.readinto(step)
        checksum.update(step[:filled])
    if checksum.hexdigest() != preamble.checksum:
        raise CorruptEntryError("its checksum does not match")
    return Entry(preamble.header, data)


def _describe_tensor(embedding: EmbeddingHeader) -> dict[str, Any]:
    return {
        "dtype": _DTYPE_NAMES[embedding.dtype],
        "shape": list(embedding.shape),
        "data_offsets": [0, embedding.byte_count],
    }
