"""Reads lists of paths or URLs: plain text, tables and JSON, each perhaps in gzip."""

import gzip
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any

from mmstitch.errors import InvalidRequestError
from mmstitch_cli.text_files import read_chunks, split_lines
from mmstitch_cli.warm.json_lists import read_json_array, read_json_lines
from mmstitch_cli.warm.names import Columns, ListEntry
from mmstitch_cli.warm.tables import has_header, read_table

_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".json", ".jsonl", ".ndjson")
_SAMPLE_LINES = 100
_GZIP_SIGNATURE = b"\x1f\x8b"
_JSON_ARRAY = re.compile(r'\s*\[\s*([{"\]]|null\b)')  # and not a path such as "[1].png"


def is_list_name(name: str) -> bool:
    """A gzip file with no other ending, such as urls.gz, is one too."""
    suffixes = PurePath(name.lower()).suffixes
    return suffixes == [".gz"] or name.lower().removesuffix(".gz").endswith(_SUFFIXES)


def read_list(file: IO[bytes], name: str, columns: Columns, encoding: str) -> Iterator[ListEntry]:
    """The format follows from the name's ending, or else from how the text starts.

    A byte order mark overrides `encoding`.
    """
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    try:
        chunks = read_chunks(_unzipped(file), encoding, "strict")
        start = next(chunks, "")
        chunks = chain([start], chunks)
        if suffix not in (".jsonl", ".ndjson") and _JSON_ARRAY.match(start):
            yield from read_json_array(chunks, columns)
        else:
            yield from _by_lines(split_lines(chunks), suffix, columns)
    except UnicodeError:
        raise InvalidRequestError(
            f"it is not {encoding} text; save it as UTF-8, or give its --encoding "
            "(windows-1252 for Excel's plain CSV in Western Europe and the Americas)"
        ) from None


def _unzipped(file: Any) -> io.BufferedIOBase:
    """It goes by the bytes: a pipe has no name, and a download may have been unzipped already."""
    buffered = io.BufferedReader(file)
    is_gzip = buffered.peek().startswith(_GZIP_SIGNATURE)
    return gzip.GzipFile(fileobj=buffered) if is_gzip else buffered


def _by_lines(lines: Iterator[str], suffix: str, columns: Columns) -> Iterator[ListEntry]:
    sample = list(islice(lines, _SAMPLE_LINES))
    first = next(filter(None, map(str.strip, sample)), "")
    is_tabbed = any("\t" in line.strip() for line in sample)
    if suffix == ".json" and first == "{":
        raise InvalidRequestError("it is a JSON object; give an array, or one object to a line")
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'{\s*"', first):
        return read_json_lines(chain(sample, lines), columns)
    if suffix in (".csv", ".tsv") or columns.source or is_tabbed or has_header(sample):
        return read_table(sample, lines, columns)
    columns.find_kept(headings=())
    return _plain(chain(sample, lines))


def _plain(lines: Iterable[str]) -> Iterator[ListEntry]:
    for number, line in enumerate(lines, start=1):
        text = line.strip()
        if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":  # as "Copy as path" gives it
            text = text[1:-1]
        is_comment = text.startswith("#") and (text[1:2].isspace() or not PurePath(text).suffix)
        if text and not is_comment:
            yield ListEntry(number, text)
