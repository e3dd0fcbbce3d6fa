"""Small files that crash a reader, or that cost far more to read than their size suggests."""

import struct
import zlib
from pathlib import Path

from PIL import Image

from tests.support.pictures import as_file

# With this on a worker's PYTHONPATH, a file that ends with one of the markers crashes it.
CRASHING = Path(__file__).with_name("crashing")
IN_HEADER, IN_DECODE, ONCE = b"CRASH IN HEADER", b"CRASH IN DECODE", b"CRASH ONCE"
DEADLOCK, STARVE = b"DEADLOCK", b"STARVE"  # these stop it, and slow it
HOLD_IN_HEADER, HOLD_IN_DECODE = b"HOLD IN HEADER", b"HOLD IN DECODE"  # these block it

BYTE, SHORT, LONG = 1, 3, 4  # TIFF's types


def _grey_tiff(data, tags):
    """A 16x16 picture. `data` starts at 8, and `tags` maps a tag to its (type, count, value)."""
    size = {256: (LONG, 1, 16), 257: (LONG, 1, 16)}
    grey = {258: (SHORT, 1, 8), 262: (SHORT, 1, 1), 277: (SHORT, 1, 1)}
    tags = size | grey | tags
    table = b"".join(struct.pack("<HHII", tag, *field) for tag, field in sorted(tags.items()))
    start = b"II*\0" + struct.pack("<I", 8 + len(data))
    return start + data + struct.pack("<H", len(tags)) + table + bytes(4)


def tiff_of_many_strips(strips=3_000_000):
    tags = {259: (SHORT, 1, 1), 273: (BYTE, strips, 8), 278: (LONG, 1, 1), 279: (LONG, 1, 256)}
    return _grey_tiff(bytes(strips), tags)


def tiff_in_one_huge_tile(side=32_000):
    packer = zlib.compressobj(1)
    data = b"".join(packer.compress(bytes(side * 16)) for _ in range(side // 16)) + packer.flush()
    data += bytes(len(data) % 2)
    tile = {322: (LONG, 1, side), 323: (LONG, 1, side), 324: (LONG, 1, 8)}
    return _grey_tiff(data, tile | {259: (SHORT, 1, 8), 325: (LONG, 1, len(data))})


def png_of_many_profiles(count=640):
    png = as_file(Image.new("RGB", (16, 16)))
    body = b"iCCPa\0\0" + zlib.compress(bytes(16_000_000), 9)
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    return png[:33] + chunk * count + png[33:]


def jpeg_of_many_scans(scans=4000):
    jpeg = as_file(Image.new("L", (4000, 4000), 128), "JPEG", progressive=True)
    return jpeg[:-2] + jpeg[jpeg.rindex(b"\xff\xda") : -2] * scans + b"\xff\xd9"


def jpeg_of_many_exif_segments(count=400_000):
    jpeg = as_file(Image.new("RGB", (16, 16)), "JPEG")
    segment = b"\xff\xe1" + struct.pack(">H", 2 + 6 + 32) + b"Exif\0\0" + bytes(32)
    return jpeg[:2] + segment * count + jpeg[2:]


# Each with what its refusal must name.
COSTLY = {
    tiff_of_many_strips: "reading its header takes over",
    tiff_in_one_huge_tile: r"decoding it takes over \d+ MiB of memory",
    png_of_many_profiles: "--max-header-seconds",
    jpeg_of_many_scans: "--max-decode-seconds",
    jpeg_of_many_exif_segments: "--max-header-seconds",
}


def escaped_data_url(count=8_000_000):
    return "data:image/png;base64," + "%41" * count
