"""The container formats that are allowed, recognised by their bytes and checked for truncation.

FFmpeg takes the end of a truncated file for the end of the video, so a model would answer about a
part of it. Both formats state the lengths of their parts, which shows the cut.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

from mmstitch.errors import InvalidVideoError

_MP4_FIRST_BOXES = (b"ftyp", b"styp", b"moov", b"mdat", b"wide", b"free", b"skip")
_MP4_MEDIA_BOXES = (b"moov", b"moof", b"mdat")
_EBML_HEADER = b"\x1a\x45\xdf\xa3"
_MATROSKA_SEGMENT = b"\x18\x53\x80\x67"
_MAX_EBML_NUMBER_BYTES = 8


class Container(NamedTuple):
    """One allowed format."""

    name: str  # for messages
    demuxer: str  # FFmpeg's name for it
    is_truncated: Callable[[bytes], bool]


def container_of(file: bytes) -> Container:
    """The format that a file's first bytes announce. Raises InvalidVideoError for any other."""
    if not file:
        raise InvalidVideoError("the file is empty")
    if file[4:8] in _MP4_FIRST_BOXES:
        return Container("MP4 or MOV", "mov", _is_mp4_truncated)
    if file.startswith(_EBML_HEADER):
        return Container("WebM or MKV", "matroska", _is_matroska_truncated)
    raise InvalidVideoError("not an MP4, MOV, WebM or MKV file")


def _is_mp4_truncated(file: bytes) -> bool:
    """The file is a row of boxes, each of which starts with its length and its kind."""
    start = 0
    while start + 8 <= len(file):
        length, kind = struct.unpack_from(">I4s", file, start)
        if length == 1:  # a 64-bit length follows
            length = int.from_bytes(file[start + 8 : start + 16])
        if length < 8:  # 0 stands for the rest of the file
            return False
        start += length
        if start > len(file):
            # Some phones append data of their own, which is no box.
            return kind in _MP4_MEDIA_BOXES
    return False


def _is_matroska_truncated(file: bytes) -> bool:
    """The file is a tree of elements, each of which starts with its ID and its length.

    A live recording leaves the lengths of its outer elements unknown, so their children are read.
    """
    start = 0
    while start < len(file):
        element = _ebml_number(file, start)
        length_field = _ebml_number(file, start + len(element))
        start += len(element) + len(length_field)
        if max(len(element), len(length_field)) > _MAX_EBML_NUMBER_BYTES:
            return False  # this is no element, but padding or damage
        unknown_length = 2 ** (7 * len(length_field)) - 1
        length = int.from_bytes(length_field) & unknown_length
        if length != unknown_length:
            start += length
            if element == _MATROSKA_SEGMENT:  # which holds all the rest
                break
    return start > len(file)


def _ebml_number(file: bytes, start: int) -> bytes:
    """The bytes of a number, filled up with zeros where the file ends within it.

    It has one more byte than it has leading zero bits.
    """
    first = file[start] if start < len(file) else 0x80
    width = 9 - first.bit_length()
    return file[start : start + width].ljust(width, b"\0")
