"""A PNG's chunks: those that Pillow does not report, and those that make it refuse good pixels."""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from mmstitch.media.image.colour import ColourCodes

SIGNATURE = b"\x89PNG\r\n\x1a\n"

_ORIENTATION_CHUNKS = (b"eXIf", b"iTXt", b"tEXt", b"zTXt")
_KNOWN_CHUNK = re.compile(rb"PLTE|IDAT|IEND|tRNS|cICP|pHYs|acTL|eXIf|iTXt|tEXt|zTXt")
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # by colour type
_LENGTHS = {b"pHYs": 9, b"cICP": 4, b"acTL": 8}  # of the metadata that a repair keeps
_COLOUR_KEY_LENGTHS = {0: 2, 2: 6}  # of tRNS, by colour type
_PALETTE = 3
# An interlaced picture's passes: the first column and row, and the steps across and down.
_ADAM7 = (
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
)
_ZLIB_HEADER_BYTES = 2
_INFLATE_BYTES = 2**14  # at a time, which give at most 17 MB


class _Chunk(NamedTuple):
    kind: bytes
    body: memoryview
    crc: bytes

    @property
    def is_intact(self) -> bool:
        return _crc(self.kind, self.body) == self.crc


class _Inflated(NamedTuple):
    """What a pass over the pixel data found."""

    length: int
    adler: int
    unused_bytes: int  # after the last block: the Adler-32 trailer, if it is there


def colour_codes(data: bytes) -> ColourCodes | None:
    for chunk in takewhile(lambda chunk: chunk.kind != b"IDAT", _chunks(data)):
        if chunk.kind == b"cICP" and len(chunk.body) == _LENGTHS[b"cICP"]:
            primaries, transfer, _matrix, is_full_range = chunk.body
            return ColourCodes(primaries, transfer, bool(is_full_range))
    return None


def orientation_chunks(data: bytes) -> list[bytes]:
    """Each chunk that can hold an orientation, wherever it stood, with a correct CRC."""
    return [
        _packed(chunk.kind, chunk.body)
        for chunk in _chunks(data)
        if chunk.kind in _ORIENTATION_CHUNKS
    ]


def without_pixels(chunks: Iterable[bytes]) -> bytes:
    """A PNG that Pillow can open to parse these chunks."""
    one_grey_pixel = struct.pack(">IIB4x", 1, 1, 8)
    return b"".join([SIGNATURE, _packed(b"IHDR", one_grey_pixel), *chunks, _packed(b"IDAT", b"")])


def has_every_row(data: bytes) -> bool:
    chunks = list(_chunks(data))
    stream = b"".join(chunk.body for chunk in chunks if chunk.kind == b"IDAT")
    needed = _filtered_bytes(_first(chunks, b"IHDR").body)
    return _inflate(stream, needed).length >= needed


def repair(data: bytes) -> bytes:
    """Keep only the chunks that decide how the picture looks. Its pixel data is not read."""
    chunks = list(_chunks(data))
    header = _first(chunks, b"IHDR")
    colour_type = header.body[9]
    lengths = _LENGTHS | {b"tRNS": _COLOUR_KEY_LENGTHS.get(colour_type)}
    kept = []
    for chunk in takewhile(lambda chunk: chunk.kind != b"IDAT", chunks):
        if chunk.kind == b"IHDR" or (chunk.kind == b"PLTE" and colour_type == _PALETTE):
            kept.append(_as_stored(chunk))  # damage to these is damage to the pixels
        elif len(chunk.body) == lengths.get(chunk.kind) or (
            chunk.kind == b"tRNS" and colour_type == _PALETTE
        ):
            kept.append(_packed(chunk.kind, chunk.body))
    pixel_data = [_as_stored(chunk) for chunk in chunks if chunk.kind == b"IDAT"]
    return b"".join([SIGNATURE, *kept, *pixel_data, _packed(b"IEND", b"")])


def repair_for_decoding(data: bytes) -> bytes:
    """`repair`, and give the pixel data a correct Adler-32 trailer.

    Raises ValueError unless a checksum vouches for that data: the trailer or the chunks' CRCs.
    """
    chunks = list(_chunks(repair(data)))
    parts = [chunk for chunk in chunks if chunk.kind == b"IDAT"]
    stream = b"".join(part.body for part in parts)
    needed = _filtered_bytes(_first(chunks, b"IHDR").body)
    inflated = _inflate(stream, needed)
    if inflated.length < needed:
        raise ValueError("the pixel data ends before the last row")
    stream = stream[: len(stream) - inflated.unused_bytes] + inflated.adler.to_bytes(4)
    start = 0
    vouched = []
    for part in parts:
        corrected = stream[start : start + len(part.body)]
        is_unchanged = corrected == part.body
        vouched.append(is_unchanged or part.is_intact or _crc(b"IDAT", corrected) == part.crc)
        start += len(part.body)
    if not all(vouched):
        raise ValueError("the pixel data fails both of its checksums")
    before = [_as_stored(chunk) for chunk in chunks if chunk.kind not in (b"IDAT", b"IEND")]
    return b"".join([SIGNATURE, *before, _packed(b"IDAT", stream), _packed(b"IEND", b"")])


def _chunks(data: bytes) -> Iterator[_Chunk]:
    """Up to IEND. After a metadata chunk with a wrong length, it goes on at the next known one."""
    view = memoryview(data)
    start = len(SIGNATURE)
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if kind == b"IEND":
            return
        end = start + 12 + length  # the length, the kind and a CRC surround the body
        chunk = _Chunk(kind, view[start + 8 : end - 4], data[end - 4 : end])
        if kind == b"IDAT" or data[end + 4 : end + 8].isalpha() or chunk.is_intact:
            yield chunk
            start = end
        elif found := _KNOWN_CHUNK.search(data, start + 8):
            start = found.start() - 4
        else:
            return


def _first(chunks: list[_Chunk], kind: bytes) -> _Chunk:
    return next(chunk for chunk in chunks if chunk.kind == kind)


def _crc(kind: bytes, body: bytes | memoryview) -> bytes:
    return zlib.crc32(body, zlib.crc32(kind)).to_bytes(4)


def _packed(kind: bytes, body: bytes | memoryview) -> bytes:
    return _as_stored(_Chunk(kind, memoryview(body), _crc(kind, body)))


def _as_stored(chunk: _Chunk) -> bytes:
    return b"".join([len(chunk.body).to_bytes(4), chunk.kind, chunk.body, chunk.crc.ljust(4)])


def _filtered_bytes(header: memoryview) -> int:
    """The length of the inflated pixel data, in which each row starts with its filter's byte."""
    width, height, depth, colour_type, is_interlaced = struct.unpack_from(">IIBB2xB", header)
    total = 0
    for left, top, across, down in _ADAM7 if is_interlaced else [(0, 0, 1, 1)]:
        row_bits = len(range(left, width, across)) * depth * _CHANNELS[colour_type]
        if row_bits:
            total += len(range(top, height, down)) * (1 + (row_bits + 7) // 8)
    return total


def _inflate(stream: bytes, needed: int) -> _Inflated:
    """Inflate without keeping the result or checking the trailer. It stops soon after `needed`."""
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    length, adler = 0, zlib.adler32(b"")
    position = _ZLIB_HEADER_BYTES
    while position < len(stream) and not inflater.eof and length <= needed:
        compressed = stream[position : position + _INFLATE_BYTES]
        rows = inflater.decompress(compressed)
        length += len(rows)
        adler = zlib.adler32(rows, adler)
        position += len(compressed)
    return _Inflated(length, adler, len(stream) - position + len(inflater.unused_data))
