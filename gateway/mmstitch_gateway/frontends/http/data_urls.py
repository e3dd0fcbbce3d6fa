"""Decodes data URLs from where they lie in a request's body, in bounded memory.

Nothing here holds the interpreter's lock for long, so a thread may run it beside the event loop.
"""

import binascii
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Self

import pybase64

from mmstitch.errors import LimitExceededError
from mmstitch_gateway.frontends.http.media_kinds import MediaKind

_STEP_BYTES = 2**17
_LONGEST_JSON_ESCAPE = len(r"\u0000")
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_NOT_DATA = b"= \t\r\n"
_LONE_PERCENT = re.compile(rb"%(?![0-9a-fA-F]{2})")


class _MalformedError(Exception):
    """A data URL cannot be decoded. Its message is for the client."""


@dataclass(frozen=True, eq=False)
class DataUrl:
    """A data URL, as the content of a JSON string: its escapes are still in it."""

    text: memoryview
    is_bare: bool = False  # the text is base64 alone, without the URL's header

    @classmethod
    def of(cls, url: str) -> Self:
        return cls(memoryview(json.dumps(url).encode())[1:-1])

    def decode(self, kind: MediaKind) -> bytes:
        """The file. The media type is ignored: it is often wrong, and the bytes tell."""
        payload = self._base64_payload()
        if payload is not None:
            with suppress(ValueError):  # the usual form, in one pass
                if len(payload) * 3 // 4 <= kind.max_bytes:
                    return pybase64.b64decode(payload, validate=True)
        try:
            return self._decode_in_steps(kind)
        except _MalformedError as error:
            raise kind.invalid(error) from None

    def _base64_payload(self) -> memoryview | None:
        if self.is_bare:
            return self.text
        header, comma, _ = bytes(self.text[:_STEP_BYTES]).partition(b",")
        return self.text[len(header) + 1 :] if comma and _says_base64(header) else None

    def _decode_in_steps(self, kind: MediaKind) -> bytes:
        """Clients also send escapes, the URL-safe alphabet, line breaks, and no padding."""
        pieces = _without_json_escapes(self.text)
        if self.is_bare:
            pieces = chain([b"data:;base64,"], pieces)
        header, comma, first_piece = next(pieces).partition(b",")
        if not comma:
            raise _MalformedError("its data URL has no comma before the data")
        pieces = _without_percent_escapes(chain([first_piece], pieces))
        if _says_base64(header):
            pieces = _from_base64(pieces)
        file = io.BytesIO()
        for piece in pieces:
            file.write(piece)
            if file.tell() > kind.max_bytes:
                raise LimitExceededError(
                    f"its file is over the limit of {kind.max_bytes} bytes ({kind.bytes_flag})"
                )
        return file.getvalue()


def _says_base64(header: bytes) -> bool:
    parameters = header.partition(b":")[2].split(b";")
    return any(parameter.strip().lower() == b"base64" for parameter in parameters)


def _without_json_escapes(text: memoryview) -> Iterator[bytes]:
    start = 0
    while start < len(text):
        piece = bytes(text[start : start + _STEP_BYTES])
        if start + len(piece) < len(text):
            piece = _up_to_split_escape(piece)
        start += len(piece)
        if b"\\" not in piece:
            yield piece
            continue
        try:
            yield json.loads(b'"' + piece + b'"').encode()
        except ValueError:
            raise _MalformedError("its data URL has an escape that is not valid JSON") from None


def _up_to_split_escape(piece: bytes) -> bytes:
    """A piece, without an escape at its end that may go on in the next piece."""
    last = piece.rfind(b"\\", -_LONGEST_JSON_ESCAPE)
    if last < 0:
        return piece
    through_last = piece[: last + 1]
    backslashes = len(through_last) - len(through_last.rstrip(b"\\"))
    begins_escape = backslashes % 2 == 1
    return piece[:last] if begins_escape else piece


def _without_percent_escapes(pieces: Iterable[bytes]) -> Iterator[bytes]:
    held = b""  # an escape that may go on in the next piece
    for piece in pieces:
        text = held + piece
        split = text.find(b"%", -2)
        text, held = (text, b"") if split < 0 else (text[:split], text[split:])
        yield _unquote(text)
    yield _unquote(held)


def _unquote(text: bytes) -> bytes:
    """`urllib.parse.unquote_to_bytes`, which takes 30 times as long for a text full of escapes.

    Quoted-printable has the same escapes, with = in place of %, and its decoder is in C.
    """
    if b"%" not in text:
        return text
    text = _LONE_PERCENT.sub(b"%25", text)
    return binascii.a2b_qp(text.replace(b"=", b"=3D").replace(b"%", b"="))


def _from_base64(pieces: Iterable[bytes]) -> Iterator[bytes]:
    held = b""  # up to three digits, which make no whole group yet
    try:
        for piece in pieces:
            digits = held + piece.translate(_STANDARD_ALPHABET, _NOT_DATA)
            whole = len(digits) - len(digits) % 4
            held = digits[whole:]
            yield pybase64.b64decode(digits[:whole], validate=True)
        yield pybase64.b64decode(held + b"=" * (-len(held) % 4), validate=True)
    except ValueError:
        raise _MalformedError("its data URL is not valid base64") from None
