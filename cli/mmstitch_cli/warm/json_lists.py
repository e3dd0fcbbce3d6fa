"""Reads lists in JSON: one value to a line, or one array. Both are streamed."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import ijson

from mmstitch.errors import InvalidRequestError
from mmstitch_cli.warm.names import Columns, ListEntry, as_id, source_columns


def read_json_lines(lines: Iterable[str], columns: Columns) -> Iterator[ListEntry]:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield ListEntry(number, problem=f"it is not JSON: {error}")
        else:
            yield from _entries(number, value, columns)


def read_json_array(chunks: Iterable[str], columns: Columns) -> Iterator[ListEntry]:
    """An entry's line is its number in the array, from 1."""
    values = ijson.items(ijson.from_iter(map(str.encode, chunks)), "item", use_float=True)
    number = 0
    try:
        for number, value in enumerate(values, start=1):
            yield from _entries(number, value, columns)
    except ijson.JSONError as error:
        cause = str(error).partition("\n")[0]
        raise InvalidRequestError(f"it is not JSON after {number} value(s): {cause}") from None


def _entries(number: int, value: Any, columns: Columns) -> Iterator[ListEntry]:
    names = list(value) if isinstance(value, dict) else []
    try:
        kept = columns.find_kept(names)
    except InvalidRequestError as error:
        yield ListEntry(number, problem=str(error))
        return
    own_id = None if kept is None else as_id(value[names[kept]])
    if isinstance(value, dict):
        fields = source_columns(names, columns.source)
        if len(fields) != 1:
            problem = f"it has the fields {', '.join(names)}; name one with --column"
            yield ListEntry(number, problem=problem, id=own_id)
            return
        value = value[names[fields[0]]]
    for text in value if isinstance(value, list) else [value]:
        text = text.get("url") if isinstance(text, dict) else text  # OpenAI's image_url
        if isinstance(text, str):
            yield ListEntry(number, text.strip(), id=own_id)
        else:
            problem = f"{json.dumps(text)[:80]} is not a path or URL"
            yield ListEntry(number, problem=problem, id=own_id)
