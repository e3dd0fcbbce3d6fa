"""A TIFF's first directory of tags.

Pillow stops reading it at a tag that points outside the file, and libtiff refuses a strip whose
stated length is wrong.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from PIL.ExifTags import Base as Tag

_SHORT, _LONG = 3, 4
_TYPE_BYTES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 8, 6: 1, 7: 1, 8: 2, 9: 4, 10: 8, 11: 4, 12: 8, 13: 4}
_ENTRY_BYTES = 12
_LENGTH_TAGS = {Tag.StripOffsets: Tag.StripByteCounts, Tag.TileOffsets: Tag.TileByteCounts}
# From here on, tags hold metadata: XMP, EXIF, ICC and so on. Those below describe the pixels.
_FIRST_METADATA_TAG = Tag.XMLPacket
_OPTIONAL_TAGS = (
    *(Tag.DocumentName, Tag.ImageDescription, Tag.Make, Tag.Model, Tag.PageName, Tag.Software),
    *(Tag.DateTime, Tag.Artist, Tag.HostComputer, Tag.XResolution, Tag.YResolution),
)
# Their decoders fail on a strip that is cut. Those of faxes and of JPEG fill it up in silence.
_CHECKED_COMPRESSIONS = (5, 8, 32773, 32946)  # LZW, Deflate, PackBits, and Deflate again


class _Entry(NamedTuple):
    type: int
    number: int  # of values
    field: bytes  # the values if they fit in four bytes, else their offset


def has_unequal_resolutions(data: bytes) -> bool:
    """Whether it is a TIFF with one resolution across and another down, as a fax is."""
    if not data.startswith((b"II*\0", b"MM\0*")):
        return False
    order = "<" if data.startswith(b"II") else ">"
    resolutions = {}
    with suppress(struct.error, ZeroDivisionError):
        (directory,) = struct.unpack_from(f"{order}I", data, 4)
        for tag, entry in _entries(data, order, directory):
            if tag in (Tag.XResolution, Tag.YResolution):
                (offset,) = struct.unpack(f"{order}I", entry.field)
                numerator, denominator = struct.unpack_from(f"{order}II", data, offset)
                resolutions[tag] = numerator / denominator
    return len(set(resolutions.values())) == 2


def repair(data: bytes) -> bytes:
    """Append a directory without the damaged metadata, and with lengths that fit the strips."""
    order = "<" if data.startswith(b"II") else ">"
    version, directory = struct.unpack_from(f"{order}HI", data, 2)
    if version != 42:  # BigTIFF has another layout
        return data
    entries = _needed_entries(data, order, directory)
    repaired = bytearray(data + bytes(len(data) % 2))
    for offsets_tag, lengths_tag in _LENGTH_TAGS.items():
        if offsets_tag in entries:
            lengths = _strip_lengths(data, order, entries, offsets_tag)
            packed = struct.pack(f"{order}{len(lengths)}I", *lengths)
            field = packed if len(lengths) == 1 else struct.pack(f"{order}I", len(repaired))
            entries[lengths_tag] = _Entry(_LONG, len(lengths), field)
            repaired += packed
    struct.pack_into(f"{order}I", repaired, 4, len(repaired))
    repaired += struct.pack(f"{order}H", len(entries))
    for tag, entry in sorted(entries.items()):
        repaired += struct.pack(f"{order}HHI4s", tag, *entry)
    return bytes(repaired + bytes(4))  # no directory follows


def _entries(data: bytes, order: str, directory: int) -> Iterator[tuple[int, _Entry]]:
    """Each tag of a directory, with its entry."""
    (count,) = struct.unpack_from(f"{order}H", data, directory)
    for index in range(count):
        tag, *fields = struct.unpack_from(
            f"{order}HHI4s", data, directory + 2 + index * _ENTRY_BYTES
        )
        yield tag, _Entry(*fields)


def _needed_entries(data: bytes, order: str, directory: int) -> dict[int, _Entry]:
    entries = {}
    for tag, entry in _entries(data, order, directory):
        is_optional = tag in _OPTIONAL_TAGS or tag in _LENGTH_TAGS.values()
        if tag >= _FIRST_METADATA_TAG:
            continue
        if _values(data, order, entry) is not None:
            entries[tag] = entry
        elif not is_optional:
            raise ValueError(f"tag {tag} is damaged")
    return entries


def _values(data: bytes, order: str, entry: _Entry) -> bytes | None:
    """None if they are of no known type, or do not lie within the file."""
    length = _TYPE_BYTES.get(entry.type, 0) * entry.number
    (offset,) = struct.unpack(f"{order}I", entry.field)
    values = entry.field[:length] if length <= 4 else data[offset : offset + length]
    return values if 0 < length == len(values) else None


def _integers(data: bytes, order: str, entry: _Entry | None) -> tuple[int, ...]:
    if entry is None:
        return ()
    code = {_SHORT: "H", _LONG: "I"}[entry.type]
    return struct.unpack(f"{order}{entry.number}{code}", _values(data, order, entry) or b"")


def _strip_lengths(
    data: bytes, order: str, entries: dict[int, _Entry], offsets_tag: Tag
) -> list[int]:
    """Each strip runs up to the next, if its decoder would notice that this is too little."""
    offsets = _integers(data, order, entries[offsets_tag])
    (compression,) = _integers(data, order, entries.get(Tag.Compression)) or (1,)
    if compression in _CHECKED_COMPRESSIONS:
        starts = sorted(set(offsets))
        ends = dict(zip(starts, [*starts[1:], len(data)], strict=True))
        return [ends[offset] - offset for offset in offsets]
    stated = _integers(data, order, entries.get(_LENGTH_TAGS[offsets_tag]))
    if any(offset + length > len(data) for offset, length in zip(offsets, stated, strict=True)):
        raise ValueError("a strip is cut")  # and the new directory would pass for the rest of it
    return list(stated)
