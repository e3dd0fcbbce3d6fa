"""What a cell of a Parquet file, or a field in JSON, holds: files, paths or URLs."""

import math
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from mmstitch_cli.warm.names import ListEntry

# The field of OpenAI's image_url, and that of a Hugging Face image which lacks its `bytes`.
TEXT_FIELDS = ("url", "path")


def entries_of_cell(line: int, cell: Any, own_id: str | int | None) -> Iterator[ListEntry]:
    """An entry for each value in it. An empty cell gives one too, so that no row goes uncounted."""
    values = _values(cell) or [None]
    for index, value in enumerate(map(_content, values), start=1):
        place = index if len(values) > 1 else 0
        if isinstance(value, bytes):
            yield ListEntry(line, data=value, place_in_line=place, id=own_id)
        elif value is None or isinstance(value, str):
            yield ListEntry(line, (value or "").strip(), place_in_line=place, id=own_id)
        else:
            problem = f"{value!r:.80} is not a file, path or URL"
            yield ListEntry(line, problem=problem, place_in_line=place, id=own_id)


def _values(cell: Any) -> list[Any]:
    if isinstance(cell, list):
        return cell
    if isinstance(cell, dict) and isinstance(cell.get("bytes"), list):
        # Hugging Face's Sequence turns a list of structs into a struct of lists.
        pairs = zip_longest(cell["bytes"], cell.get("path") or ())
        return [data or path for data, path in pairs]
    return [cell]


def _content(value: Any) -> Any:
    if isinstance(value, dict):
        if isinstance(data := value.get("bytes"), bytes) and data:
            return data
        if any(name in value for name in ("bytes", *TEXT_FIELDS)):
            return next(filter(None, map(value.get, TEXT_FIELDS)), data or None)
    if isinstance(value, float) and math.isnan(value):  # an empty cell, from pandas
        return None
    return value
