"""The items of a HEIC or AVIF file, and the properties of the one that is shown."""

import io
import struct
from collections.abc import Iterator

from mmstitch.media.image.colour import ColourCodes
from mmstitch.media.image.containers.boxes import Box, boxes, children

_VERSION_AND_FLAGS = 4
_METADATA_ITEMS = (b"Exif", b"mime", b"uri ")
_UNKNOWN_ITEM = b"skip"
_HIGH_BIT_DEPTH, _TWELVE_BIT = 0x40, 0x20  # flags in the third byte of av1C


def without_garbled_items(data: bytes) -> bytes:
    """The file, with each item whose type or names are not valid text made an unknown one.

    pi-heif 1.4 dereferences a null pointer on such an item, which one damaged byte can cause.
    """
    garbled = [(start, end) for start, end in _item_types(data) if _is_garbled(data[start:end])]
    return bytes(_hide_items(data, garbled)) if garbled else data


def repair(data: bytes) -> bytes:
    """Hide EXIF and XMP, and end the last box with the file. The orientation is in neither."""
    metadata = [item for item in _item_types(data) if data.startswith(_METADATA_ITEMS, item[0])]
    repaired = _hide_items(data, metadata)
    *_, last = boxes(data)
    if last.body == last.start + 8:
        struct.pack_into(">I", repaired, last.start, last.end - last.start)
    return bytes(repaired)


def colour_codes(data: bytes) -> ColourCodes | None:
    """Those of the primary item. A gain map beside an SDR picture has codes of its own."""
    properties = _primary_properties(data)
    if not any(box.kind in (b"colr", b"av1C", b"hvcC") for box in properties):
        # A grid may leave its colour to its tiles, which are the first to be listed.
        properties = [box for box in _properties(data) if box.kind == b"colr"][:1]
    for box in properties:
        if box.kind == b"colr" and data.startswith(b"nclx", box.body):
            primaries, transfer = struct.unpack_from(">HH", data, box.body + 4)
            return ColourCodes(primaries, transfer)  # the decoders give RGB of the full range
    return None


def av1_bit_depth(data: bytes) -> int:
    """Of an AVIF's primary item or, for a grid, of the tiles, which are the first to be listed."""
    properties = [*_primary_properties(data), *_properties(data)]
    flags = next(data[box.body + 2] for box in properties if box.kind == b"av1C")
    if not flags & _HIGH_BIT_DEPTH:
        return 8
    return 12 if flags & _TWELVE_BIT else 10


def _in_meta(data: bytes, kind: bytes) -> list[Box]:
    meta = next((box for box in boxes(data) if box.kind == b"meta"), None)
    return children(data, meta, kind, _VERSION_AND_FLAGS) if meta else []


def _item_types(data: bytes) -> Iterator[tuple[int, int]]:
    """For each item, the span of its type of four letters and of the names that follow it."""
    for info in _in_meta(data, b"iinf"):
        count_bytes = 2 if data.startswith(b"\0", info.body) else 4
        for item in children(data, info, b"infe", _VERSION_AND_FLAGS + count_bytes):
            id_bytes = 4 if data.startswith(b"\3", item.body) else 2
            start = item.body + _VERSION_AND_FLAGS + id_bytes + 2  # after a protection index
            if start < item.end:
                yield start, item.end


def _is_garbled(type_and_names: bytes) -> bool:
    try:
        type_and_names[:4].decode("ascii")
        type_and_names[4:].decode("utf-8")
    except UnicodeDecodeError:
        return True
    return False


def _hide_items(data: bytes, items: list[tuple[int, int]]) -> bytearray:
    hidden = bytearray(data)
    for start, end in items:
        hidden[start:end] = _UNKNOWN_ITEM.ljust(end - start, b"\0")[: end - start]
    return hidden


def _properties(data: bytes) -> list[Box]:
    return [
        box
        for section in _in_meta(data, b"iprp")
        for container in children(data, section, b"ipco")
        for box in boxes(data, container.body, container.end)
    ]


def _primary_properties(data: bytes) -> list[Box]:
    primary = [
        int.from_bytes(data[box.body + _VERSION_AND_FLAGS : box.end])
        for box in _in_meta(data, b"pitm")
    ]
    numbered = dict(enumerate(_properties(data), start=1))
    return [
        numbered[number]
        for section in _in_meta(data, b"iprp")
        for table in children(data, section, b"ipma")
        for item, number in _associations(data[table.body : table.end])
        if item in primary and number in numbered
    ]


def _associations(table: bytes) -> Iterator[tuple[int, int]]:
    """The pairs of an item's ID and a property's number in the body of an `ipma` box."""
    fields = io.BytesIO(table)
    version, flags, _count = struct.unpack(">B3sI", fields.read(8))
    number_bytes = 2 if flags[-1] & 1 else 1
    number_mask = 2 ** (8 * number_bytes - 1) - 1  # the top bit says "essential"
    while item := fields.read(4 if version else 2):
        for _ in range(int.from_bytes(fields.read(1))):
            yield int.from_bytes(item), int.from_bytes(fields.read(number_bytes)) & number_mask
