"""Reads lists in JSON: one value to a line, or one array. Both are streamed."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import ijson

from mmstitch.errors import InvalidRequestError
from mmstitch_cli.warm.cells import entries_of_cell
from mmstitch_cli.warm.names import Columns, ListEntry, as_id, looks_like_source, source_columns


def read_json_lines(lines: Iterable[str], columns: Columns) -> Iterator[ListEntry]:
    rows = _Rows(columns)
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield ListEntry(number, problem=f"it is not JSON: {error}")
        else:
            yield from rows.entries(number, value)


def read_json_array(chunks: Iterable[str], columns: Columns) -> Iterator[ListEntry]:
    """An entry's line is its number in the array, from 1."""
    # With use_float, a whole number of over 63 bits in any field would end the array.
    values = ijson.items(ijson.from_iter(map(str.encode, chunks)), "item")
    rows = _Rows(columns)
    number = 0
    try:
        for number, value in enumerate(values, start=1):
            yield from rows.entries(number, value)
    except ijson.JSONError as error:
        cause, _, excerpt = str(error).partition("\n")
        if "NaN" in excerpt:  # Python writes it
            cause += " JSON has no NaN: write null, or save it as JSON Lines"
        raise InvalidRequestError(f"it is not JSON after {number} value(s): {cause}") from None


class _Rows:
    """Turns one list's values into entries."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns
        self._has_found_field = False

    def entries(self, number: int, value: Any) -> Iterator[ListEntry]:
        names = list(value) if isinstance(value, dict) else []
        own_id = None
        try:
            kept = self._columns.find_kept(names)
            own_id = None if kept is None else as_id(value[names[kept]])
            cell = self._source_field(value) if isinstance(value, dict) else value
        except InvalidRequestError as error:
            yield ListEntry(number, problem=str(error), id=own_id)
            return
        yield from entries_of_cell(number, cell, own_id)

    def _source_field(self, row: dict[str, Any]) -> Any:
        names = list(row)
        wanted = self._columns.source
        fields = source_columns(names, wanted)
        if len(fields) == 1:
            self._has_found_field = True
            return row[names[fields[0]]]
        has_source = any(isinstance(v, str) and looks_like_source(v) for v in row.values())
        if self._has_found_field and not (fields or has_source):
            return None  # a row of text alone, as chat data sets have among their images
        if wanted and not fields:
            raise InvalidRequestError(f"it has no field {wanted!r}, only {', '.join(names)}")
        raise InvalidRequestError(f"it has the fields {', '.join(names)}; name one with --column")
