"""Reads a Parquet file's column of images: as URLs, paths, bytes, or Hugging Face's structs."""

from collections.abc import Iterator
from typing import IO, Any

from mmstitch.errors import InvalidRequestError, SetupError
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
                yield from _entries(number, row[source], as_id(row.get(kept_name)))


def _entries(number: int, cell: Any, own_id: str | int | None) -> Iterator[ListEntry]:
    values = cell if isinstance(cell, list) else [cell]
    for place, value in enumerate(values or [None], start=1):
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path") or value.get("url")
        if isinstance(value, bytes):
            place_in_line = place if len(values) > 1 else 0
            yield ListEntry(number, data=value, place_in_line=place_in_line, id=own_id)
        elif value is None or isinstance(value, str):
            yield ListEntry(number, (value or "").strip(), id=own_id)
        else:
            yield ListEntry(number, problem=f"{value!r:.80} is not a file, path or URL", id=own_id)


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
    from pyarrow import types

    structs, binaries, texts = [], [], []
    for column in table.schema_arrow:
        kind = column.type
        while hasattr(kind, "value_type"):  # a list, or a dictionary encoding
            kind = kind.value_type
        if types.is_struct(kind) and "bytes" in kind.names:
            structs.append(column.name)
        elif types.is_binary(kind) or types.is_large_binary(kind):
            binaries.append(column.name)
        elif types.is_string(kind) or types.is_large_string(kind):
            texts.append(column.name)

    def usual(names: list[str]) -> list[str]:
        return [names[index] for index in source_columns(names, None)]

    if files := usual(structs + binaries) or structs:
        return files
    batches = table.iter_batches(_BATCH_ROWS, columns=texts)
    sample = next(batches).to_pydict() if texts and table.metadata.num_rows else {}
    filled = [name for name, cells in sample.items() if _has_source(cells)]
    return usual(filled) or filled or usual(texts) or binaries


def _has_source(cells: list[Any]) -> bool:
    texts = [entry.text for cell in cells for entry in _entries(0, cell, None)]
    return any(looks_like_source(text) or is_video_name(text) for text in texts)
