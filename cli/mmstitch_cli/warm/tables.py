"""Finds the column of paths or URLs in a table, as spreadsheets save them.

The delimiter depends on the locale; titles and empty rows may stand above the header; and there
may be no header at all.

The csv module parses the table, but the delimiter is chosen here, by which one yields clean paths.
A sniffer cannot use that clue. csv.Sniffer fails on a title or a single column, and cuts
"1,5;a.jpg" at its decimal comma. CleverCSV cuts a column of URLs at the commas inside them.
Neither finds the header's row.
"""

import _csv
import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from mmstitch.errors import InvalidRequestError
from mmstitch_cli.warm.names import (
    Columns,
    ListEntry,
    is_video_name,
    looks_like_source,
    source_columns,
)

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for one column, whose cells then may hold any of the others unquoted


@dataclass(frozen=True)
class _Shape:
    """How a table is laid out."""

    delimiter: str
    columns: Sequence[int]  # the candidates
    first_row: int  # of data
    header: Sequence[str] = ()


def has_header(sample: Sequence[str]) -> bool:
    """Whether text starts like a table. A lone word such as "photos" is likelier a folder."""
    shape = _by_header(sample, None)
    return shape is not None and len(shape.header) > 1


def read_table(sample: Sequence[str], rest: Iterable[str], columns: Columns) -> Iterator[ListEntry]:
    if not any(line.strip(f"{_DELIMITERS} \r\n") for line in sample):
        return
    shape = _by_header(sample, columns.source) or _by_content(sample, columns.source)
    if len(shape.columns) > 1:
        names = [shape.header[c] if shape.header else str(c + 1) for c in shape.columns]
        raise InvalidRequestError(
            f"the columns {' and '.join(names)} could both be meant; choose with --column"
        )
    (column,) = shape.columns
    kept = _kept_column(shape, columns)
    # Strict, or a quote that is never closed would swallow the rows after it.
    reader = _reader(chain(sample, rest), shape.delimiter, strict=True)
    done = 0
    try:
        for index, raw in enumerate(reader):
            row = [cell.strip() for cell in raw]
            text = row[column] if column < len(row) else ""
            is_header_again = shape.header and text == shape.header[column]  # of joined files
            if index >= shape.first_row and any(row) and not is_header_again:
                own_id = row[kept] if kept is not None and kept < len(row) else None
                yield ListEntry(reader.line_num, text, id=own_id)
            elif text and not shape.header:
                yield ListEntry(reader.line_num, text, may_be_heading=True)
            done = reader.line_num
    except csv.Error as error:
        raise InvalidRequestError(
            f"it cannot be read from line {done + 1} on ({error}); a cell with a quote in it "
            "must be in quotes, with that quote doubled"
        ) from None


def _kept_column(shape: _Shape, columns: Columns) -> int | None:
    if columns.kept and columns.kept.isdecimal() and int(columns.kept) > 0:
        return int(columns.kept) - 1
    return columns.find_kept(shape.header)


def _by_header(sample: Sequence[str], wanted: str | None) -> _Shape | None:
    """The shape that a row of column names shows, if there is such a row."""
    shapes = []
    for delimiter in _DELIMITERS:
        rows = _rows(sample, delimiter)
        for index, row in enumerate(rows):
            if _filled_columns([row]):
                break  # the data has begun
            if named := source_columns(row, wanted):
                filled = _filled_columns(rows[index + 1 :])
                # A column called "source" may hold credits, with the paths under another name.
                columns = named if wanted or not filled else [c for c in named if c in filled]
                if columns:
                    used_delimiter = delimiter if len(row) > 1 else _NO_DELIMITER
                    shapes.append(_Shape(used_delimiter, columns, first_row=index + 1, header=row))
    # A title may be such a name too. The header is the first of those with the most cells.
    return max(
        shapes, key=lambda shape: (sum(map(bool, shape.header)), -shape.first_row), default=None
    )


def _by_content(sample: Sequence[str], wanted: str | None) -> _Shape:
    """The shape of a table without a header, from the cells that look like paths or URLs."""
    if wanted and not (wanted.isdecimal() and int(wanted) > 0):
        raise InvalidRequestError(f"it has no column {wanted!r}")

    def regularity(delimiter: str) -> tuple[bool, int, int]:
        """The true delimiter cuts all rows alike, finds a source in each, and cuts it clean."""
        rows = [row for row in _rows(sample, delimiter) if _filled_columns([row])]
        widths = set(map(len, rows))
        length = sum(len(row[c]) for row in rows for c in _filled_columns([row]))
        return len(widths) == 1 and widths != {1}, len(rows), -length

    delimiter = max(_DELIMITERS, key=regularity)
    if not regularity(delimiter)[0]:
        delimiter = _NO_DELIMITER
    rows = _rows(sample, delimiter)
    first = next((index for index, row in enumerate(rows) if _filled_columns([row])), 0)
    columns = [int(wanted) - 1] if wanted else _filled_columns(rows)
    if columns:
        return _Shape(delimiter, columns, first)
    raise InvalidRequestError("no column holds image paths or URLs; name one with --column")


def _filled_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    """Those whose cells look like paths or URLs. Videos count only where nothing else does."""
    cells = [pair for row in rows for pair in enumerate(row)]
    usual = {c for c, cell in cells if looks_like_source(cell)}
    return sorted(usual or {c for c, cell in cells if is_video_name(cell)})


def _rows(sample: Sequence[str], delimiter: str) -> list[list[str]]:
    try:
        return [[cell.strip() for cell in row] for row in _reader(sample, delimiter)]
    except csv.Error:
        return []


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> "_csv.Reader":
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
