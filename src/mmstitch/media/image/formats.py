"""The image formats that are allowed, recognised by their bytes.

None of their readers runs another program, as Pillow's for EPS does.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

import pi_heif
from PIL import Image

from mmstitch.media.image.containers import gif, heif, jpeg, jpeg2000, jxl, png, tiff, webp

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)

_TGA_HEADER = re.compile(
    rb"""
    .( \0 [\x02\x03\x0a\x0b] .{5}                   # no palette: in colour or in grey
     | \x01 [\x01\x02\x09\x0a] .{4} [\x0f\x10\x18\x20]  # a palette, with entries of so many bits
     )
    .{4} (?!\0\0).. (?!\0\0)..                      # the origin, the width and the height
    [\x01\x08\x0f\x10\x18\x20] [\0-\x3f]            # bits a pixel, and flags
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Format:
    """One allowed format."""

    name: str  # for messages
    reader: str  # Pillow's name for it
    signature: bytes | None = None  # a regular expression, where Pillow's test will not do
    repair: Callable[[bytes], bytes] | None = None  # see `containers`
    repair_for_decoding: Callable[[bytes], bytes] | None = None  # if that takes more
    has_unread_kinds: bool = False  # a sound file may hold samples that Pillow has no reader for
    time_factor: int = 1  # on --max-decode-seconds, for a slow codec


_FORMATS = (
    # Pillow's JPEG reader also opens MPO.
    Format("JPEG", "JPEG", repair=jpeg.repair, repair_for_decoding=jpeg.repair_for_decoding),
    Format("PNG", "PNG", repair=png.repair, repair_for_decoding=png.repair_for_decoding),
    Format("WebP", "WEBP", repair=webp.repair),
    Format("GIF", "GIF", repair=gif.repair),
    Format("BMP", "BMP", has_unread_kinds=True),
    Format("TIFF", "TIFF", repair=tiff.repair, has_unread_kinds=True),
    Format("AVIF", "AVIF", repair=heif.repair, time_factor=2),
    Format("HEIC", "HEIF", repair=heif.repair, time_factor=2),
    Format("JPEG XL", "JXL", re.escape(jxl.CODESTREAM) + b"|" + jxl.CONTAINER, time_factor=4),
    Format("JPEG 2000", "JPEG2000", repair=jpeg2000.repair, time_factor=4),
    Format("ICO", "ICO", rb"\0\0\x01\0[^\0]\0"),
    Format("PNM", "PPM", rb"P[1-6]\s+(#|\d+\s+(\d|#|$))"),  # Pillow's takes "Python" for one
    Format("PSD", "PSD", has_unread_kinds=True),
    Format("QOI", "QOI", time_factor=4),
    Format("DDS", "DDS", rb"DDS \x7c\0\0\0", has_unread_kinds=True),
    Format("PCX", "PCX", rb"\x0a[\0\x02\x03\x05]\x01[\x01\x02\x04\x08]"),
    Format("SGI", "SGI", rb"\x01\xda[\0\x01][\x01\x02]"),
    Format("Sun raster", "SUN"),
)
_TGA = Format("TGA", "TGA")
_NAMES = [format.name for format in _FORMATS]

FORMAT_LIST = f"{', '.join(_NAMES)} or {_TGA.name}"


def format_of(data: bytes) -> Format | None:
    """The format that a file's first bytes announce, whatever follows them.

    Sixteen bytes are enough, except for TGA. It has no signature, so all its header must fit.
    """
    Image.init()
    for format in _FORMATS:
        if _has_signature(format, data[:16]):
            return format
    return _TGA if _TGA_HEADER.match(data) else None


def _has_signature(format: Format, head: bytes) -> bool:
    if format.signature:
        return bool(re.match(format.signature, head))
    _, accepts = Image.OPEN.get(format.reader, (None, None))
    return bool(head) and accepts is not None and accepts(head) is True
