"""Decodes data URLs from where they lie in a request's body, in bounded memory.

Nothing here holds the interpreter's lock for long, so a thread may run it beside the event loop.
"""

import binascii
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, groupby
from operator import itemgetter
from typing import Self

import pybase64

from mmstitch.errors import LimitExceededError
from mmstitch_gateway.frontends.http.media_kinds import MediaKind

_STEP_BYTES = 2**17
_LONGEST_JSON_ESCAPE = len(r"\u0000")
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_NOT_DATA = b"= \t\r\n"
_LONE_PERCENT = re.compile(rb"%(?![0-9a-fA-F]{2})")
# A browser's recording has commas in its media type: `data:video/webm;codecs=vp8,opus;base64,`.
_HEADER_WITH_CODECS = re.compile(rb"([^,]{0,128}; ?codecs=[^;]{0,128};base64),")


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
        with _refusing(kind):
            header, pieces = self._header_and_data()
            return _join(_from_base64(pieces) if _says_base64(header) else pieces, kind)

    def decode_list(self, kind: MediaKind) -> Iterator[bytes]:
        """The files of a URL that has several in base64, with commas between. One at a time."""
        with _refusing(kind):
            _, pieces = self._header_and_data()
            for _, numbered in groupby(_numbered_by_commas(pieces), key=itemgetter(0)):
                yield _join(_from_base64(piece for _, piece in numbered), kind)

    def _base64_payload(self) -> memoryview | None:
        if self.is_bare:
            return self.text
        header, comma, _ = _split_header(bytes(self.text[:_STEP_BYTES]))
        return self.text[len(header) + 1 :] if comma and _says_base64(header) else None

    def _header_and_data(self) -> tuple[bytes, Iterator[bytes]]:
        """The header, and the data in steps, without JSON's escapes and without a URL's."""
        pieces = _without_json_escapes(self.text)
        if self.is_bare:
            pieces = chain([b"data:;base64,"], pieces)
        header, comma, first_piece = _split_header(next(pieces))
        if not comma:
            raise _MalformedError("its data URL has no comma before the data")
        return header, _without_percent_escapes(chain([first_piece], pieces))


@contextmanager
def _refusing(kind: MediaKind) -> Iterator[None]:
    try:
        yield
    except _MalformedError as error:
        raise kind.invalid(error) from None


def _join(pieces: Iterable[bytes], kind: MediaKind) -> bytes:
    file = io.BytesIO()
    for piece in pieces:
        file.write(piece)
        if file.tell() > kind.max_bytes:
            raise LimitExceededError(
                f"its file is over the limit of {kind.max_bytes} bytes ({kind.bytes_flag})"
            )
    return file.getvalue()


def _numbered_by_commas(pieces: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    """The pieces, cut at commas. Each comes with the number of commas before it."""
    commas = 0
    for piece in pieces:
        first, *others = piece.split(b",")
        yield commas, first
        for other in others:
            commas += 1
            yield commas, other


def _split_header(start: bytes) -> tuple[bytes, bytes, bytes]:
    """A URL's header, the comma after it if there is one, and the rest."""
    if match := _HEADER_WITH_CODECS.match(start):
        return match[1], b",", start[match.end() :]
    return start.partition(b",")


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
    """Clients also send the URL-safe alphabet, line breaks, and no padding."""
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
