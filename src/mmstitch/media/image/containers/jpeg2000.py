"""A JPEG 2000 file's boxes and its end marker."""

from mmstitch.media.image.containers.boxes import boxes

CODESTREAM = b"\xff\x4f\xff\x51"
CONTAINER = b"\0\0\0\x0cjP  \r\n\x87\n"

_END = b"\xff\xd9"
_NEEDED_BOXES = (b"jP  ", b"ftyp", b"jp2h")


def repair(data: bytes) -> bytes:
    """Drop the metadata, and end the codestream. Each tile states its length, so a cut shows."""
    start = data.index(CODESTREAM)
    before = [
        data[box.start : box.end] for box in boxes(data, 0, start) if box.kind in _NEEDED_BOXES
    ]
    if before:
        before.append(b"\0\0\0\0jp2c")  # a box that runs to the end of the file
    return b"".join([*before, data[start:], b"" if data.endswith(_END) else _END])
