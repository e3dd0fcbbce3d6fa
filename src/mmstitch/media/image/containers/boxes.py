"""ISO base media boxes, of which HEIC, AVIF, JPEG 2000 and JPEG XL files are made."""

import struct
from collections.abc import Iterator
from typing import NamedTuple


class Box(NamedTuple):
    """Where a box lies in its file."""

    kind: bytes
    start: int
    body: int  # the offset that follows its length and its kind
    end: int


def boxes(data: bytes, start: int = 0, end: int | None = None) -> Iterator[Box]:
    """The boxes between two offsets. One with an impossible length takes all that is left."""
    end = len(data) if end is None else end
    while start + 8 <= end:
        length, kind = struct.unpack_from(">I4s", data, start)
        body = start + 8
        if length == 1:  # a 64-bit length follows
            length = int.from_bytes(data[body : body + 8])
            body += 8
        box_end = start + length if body <= start + length <= end else end
        yield Box(kind, start, body, box_end)
        start = box_end


def children(data: bytes, parent: Box, kind: bytes, skip: int = 0) -> list[Box]:
    """The boxes of one kind within another, whose own fields take `skip` bytes."""
    return [box for box in boxes(data, parent.body + skip, parent.end) if box.kind == kind]
