"""Reads chat requests from JSON lines, plain or in OpenAI's batch form, one line at a time."""

import gzip
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmstitch.errors import InvalidRequestError
from mmstitch_cli.compare.cases import Case
from mmstitch_cli.text_files import read_chunks, split_lines

_MAX_LINE_CHARACTERS = 256 * 2**20  # the gateway's default --max-request-bytes
_BOM = "\N{BYTE ORDER MARK}"  # joining two files leaves one in the middle
_JSON_DOCUMENT = re.compile(r"\[\s*({|$)|{$")


@dataclass(frozen=True)
class BadLine:
    """A line that holds no chat request."""

    name: str
    problem: str


def read_requests(name: str) -> Iterator[Case | BadLine]:
    """`name` is a path, or - for standard input. Blank lines give nothing."""
    try:
        with ExitStack() as stack:
            file: Any = sys.stdin.buffer
            if name != "-":
                file = stack.enter_context(Path(name).open("rb"))
            if name.lower().endswith(".gz"):
                file = gzip.GzipFile(fileobj=file)
            # A stray byte is kept, to spoil only its own line.
            chunks = read_chunks(file, "utf-8", "surrogateescape")
            yield from _parse_lines(split_lines(chunks, _MAX_LINE_CHARACTERS), name)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidRequestError(f"cannot read {name}: {cause}") from None


def _parse_lines(lines: Iterable[str], name: str) -> Iterator[Case | BadLine]:
    is_first = True
    for number, line in enumerate(lines, start=1):
        if len(line) > _MAX_LINE_CHARACTERS:
            yield BadLine(f"line {number}", "it is longer than 256 MiB")
            continue
        line = line.lstrip(_BOM).strip()
        if not line:
            continue
        if is_first and _JSON_DOCUMENT.match(line):
            raise InvalidRequestError(
                f"{name}, line {number}: the file is a JSON array or indented JSON, not one "
                "request to a line; convert it with jq -c '.[]' or jq -c ."
            )
        if is_first and "\0" in line:
            raise InvalidRequestError(
                f"{name} is not UTF-8 text: save it as UTF-8, or if it is in gzip, end its name "
                "in .gz"
            )
        is_first = False
        try:
            yield _parse(line, number)
        except InvalidRequestError as error:
            yield BadLine(f"line {number}", str(error))


def _parse(line: str, number: int) -> Case:
    try:
        body = json.loads(line.encode())
    except UnicodeError:
        raise InvalidRequestError("it is not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("line 1 ", "")
        raise InvalidRequestError(f"it is not JSON: {cause}") from None

    name = f"line {number}"
    if isinstance(body, dict) and "body" in body and "messages" not in body:
        route = str(body.get("url") or "/v1/chat/completions")
        if not route.rstrip("/").endswith("/chat/completions"):
            raise InvalidRequestError(f"it is for {route!r:.80}, not /v1/chat/completions")
        if "custom_id" in body:
            name += f" ({body['custom_id']!r:.80})"
        body = body["body"]

    messages = body.get("messages") if isinstance(body, dict) else None
    if not isinstance(messages, list) or not all(isinstance(item, dict) for item in messages):
        raise InvalidRequestError('it is not a chat request, with a list of "messages"')
    return Case(name, body)
