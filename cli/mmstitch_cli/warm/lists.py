"""Reads lists of paths or URLs: plain text, tables and JSON Lines."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import PurePath
from typing import IO

import webencodings

from mmstitch.errors import InvalidRequestError
from mmstitch_cli.warm.names import ListEntry, source_columns
from mmstitch_cli.warm.tables import has_header, read_table

LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv", ".tsv", ".jsonl", ".ndjson")
_SAMPLE_LINES = 100


def read_list(file: IO[bytes], name: str, column: str | None, encoding: str) -> Iterator[ListEntry]:
    """The format follows from the name's ending, or else from the first lines."""
    lines = _lines(file, encoding)
    try:
        sample = list(islice(lines, _SAMPLE_LINES))
        suffix = PurePath(name).suffix.lower()
        first = next(filter(None, map(str.strip, sample)), "")
        is_tabbed = any("\t" in line.strip() for line in sample)
        if suffix in (".jsonl", ".ndjson") or re.match(r'{\s*"', first):
            yield from _json_lines(chain(sample, lines), column)
        elif suffix in (".csv", ".tsv") or column or is_tabbed or has_header(sample):
            yield from read_table(sample, lines, column)
        else:
            yield from _plain(chain(sample, lines))
    except UnicodeError:
        raise InvalidRequestError(
            f"it is not {encoding} text; save it as UTF-8, or give its --encoding "
            "(windows-1252 for Excel's plain CSV in Western Europe and the Americas)"
        ) from None


def _lines(file: IO[bytes], encoding: str) -> Iterator[str]:
    """With their ends. A byte order mark overrides `encoding`."""
    chunks, _ = webencodings.iter_decode(iter(partial(file.read, 2**16), b""), encoding, "strict")
    rest = ""
    for chunk in chunks:
        *whole, rest = io.StringIO(f"{rest}{chunk}", newline="").readlines()
        yield from whole
    if rest:
        yield rest


def _plain(lines: Iterable[str]) -> Iterator[ListEntry]:
    for number, line in enumerate(lines, start=1):
        text = line.strip()
        if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":  # as "Copy as path" gives it
            text = text[1:-1]
        is_comment = text.startswith("#") and (text[1:2].isspace() or not PurePath(text).suffix)
        if text and not is_comment:
            yield ListEntry(number, text)


def _json_lines(lines: Iterable[str], column: str | None) -> Iterator[ListEntry]:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield ListEntry(number, problem=f"it is not JSON: {error}")
            continue
        if isinstance(value, dict):
            fields = source_columns(list(value), column)
            if len(fields) != 1:
                problem = f"it has the fields {', '.join(value)}; name one with --column"
                yield ListEntry(number, problem=problem)
                continue
            value = list(value.values())[fields[0]]
        for text in value if isinstance(value, list) else [value]:
            text = text.get("url") if isinstance(text, dict) else text  # OpenAI's image_url
            if isinstance(text, str):
                yield ListEntry(number, text.strip())
            else:
                yield ListEntry(number, problem=f"{json.dumps(text)[:80]} is not a path or URL")
