"""Reads a Parquet file's column of images: as URLs, paths, bytes, or Hugging Face's structs."""

from collections.abc import Iterator
from typing import IO, Any

from mmstitch.errors import InvalidRequestError, SetupError
from mmstitch.media.image.header import claimed_format
from mmstitch.media.kinds import HEAD_BYTES, is_video
from mmstitch_cli.media_urls import is_data_url
from mmstitch_cli.warm.cells import TEXT_FIELDS, entries_of_cell
from mmstitch_cli.warm.items import NotAnImageError
from mmstitch_cli.warm.names import (
    Columns,
    ListEntry,
    as_id,
    is_video_name,
    looks_like_source,
    source_columns,
)

_BATCH_ROWS = 32  # each may hold a photo
_BUFFER_BYTES = 2**20  # without a buffer, a whole row group of the column is read at once
_LONGEST_HASH_BYTES = 64


def read_parquet(file: IO[bytes], columns: Columns, optional: bool) -> Iterator[ListEntry]:
    """An entry's line is its row, from 1. `file` must be seekable.

    An `optional` file was found in a folder, and is skipped if it has no column of images.
    """
    try:
        from pyarrow import parquet
    except ImportError:
        error = NotAnImageError if optional else SetupError
        raise error("reading Parquet needs an extra: install mmstitch[parquet]") from None
    table = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    if optional and not table.metadata.num_rows:  # as Spark writes for an empty partition
        raise NotAnImageError("it has no rows")
    names = table.schema_arrow.names
    source = _source_column(table, columns.source, optional)
    kept = columns.find_kept(names)
    kept_name = None if kept is None else names[kept]
    wanted = list(dict.fromkeys(name for name in (source, kept_name) if name is not None))
    number = 0
    for group in range(table.num_row_groups):
        for batch in table.iter_batches(_BATCH_ROWS, [group], wanted, use_threads=False):
            for row in batch.to_pylist():
                number += 1
                yield from entries_of_cell(number, row[source], as_id(row.get(kept_name)))


def _source_column(table: Any, wanted: str | None, optional: bool) -> str:
    names: list[str] = table.schema_arrow.names
    if wanted:
        found = [names[index] for index in source_columns(names, wanted)]
    else:
        found = _likely_columns(table)
    if len(found) > 1:
        raise InvalidRequestError(
            f"the columns {' and '.join(found)} could both be meant; choose with --column"
        )
    if not found:
        problem = f"it has no column {wanted!r}" if wanted else "no column holds images"
        error = NotAnImageError if optional else InvalidRequestError
        raise error(f"{problem}; name one of {', '.join(names)} with --column")
    return found[0]


def _likely_columns(table: Any) -> list[str]:
    """The files themselves go before their paths or URLs, and a usual name before any other."""
    structs, binaries, texts = _columns_by_type(table.schema_arrow)
    if files := _usual(structs + binaries) or structs:
        return files
    batches = table.iter_batches(_BATCH_ROWS, columns=binaries + texts)
    sample = next(batches).to_pydict() if binaries + texts and table.metadata.num_rows else {}
    filled = [name for name, cells in sample.items() if _has_source(cells)]
    files = [name for name in filled if name in binaries]
    return files or _usual(filled) or filled or _usual(texts) or binaries


def _columns_by_type(schema: Any) -> tuple[list[str], list[str], list[str]]:
    """The names of those that hold Hugging Face's structs, bytes, and text."""
    import pyarrow as pa

    binary_types = (pa.binary(), pa.large_binary(), pa.binary_view())
    text_types = (pa.string(), pa.large_string(), pa.string_view())
    structs, binaries, texts = [], [], []
    for column in schema:
        kind = column.type
        while hasattr(kind, "value_type"):  # a list, or a dictionary encoding
            kind = kind.value_type
        fields = kind.names if pa.types.is_struct(kind) else []
        if "bytes" in fields:
            structs.append(column.name)
        elif kind in binary_types:
            binaries.append(column.name)
        elif kind in text_types or any(name in fields for name in TEXT_FIELDS):
            texts.append(column.name)
    return structs, binaries, texts


def _usual(names: list[str]) -> list[str]:
    return [names[index] for index in source_columns(names, None)]


def _has_source(cells: list[Any]) -> bool:
    return any(_is_source(entry) for cell in cells for entry in entries_of_cell(0, cell, None))


def _is_source(entry: ListEntry) -> bool:
    if entry.data:
        # A column of hashes has a short signature now and then, but no file is as short as a hash.
        is_media = bool(claimed_format(entry.data)) or is_video(entry.data[:HEAD_BYTES])
        return is_media and len(entry.data) > _LONGEST_HASH_BYTES
    return looks_like_source(entry.text) or is_video_name(entry.text) or is_data_url(entry.text)
