"""The blocks before a GIF's first picture."""

import re
import struct

_SCREEN_END = 13  # of the signature and the screen's descriptor
_HAS_PALETTE = 0x80
_GRAPHIC_CONTROL = re.compile(rb"\x21\xf9\x04.{4}\0", re.DOTALL)  # names the transparent colour
_PICTURE = re.compile(rb"(?<=\0),(?=.{9})", re.DOTALL)  # an extension ends with a zero


def repair(data: bytes) -> bytes:
    """Drop the comments and the applications' extensions, whose lengths may be wrong."""
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    palette_end = _SCREEN_END + (3 * 2 ** (1 + flags % 8) if flags & _HAS_PALETTE else 0)
    if data.startswith(b",", palette_end):
        return data
    for found in _PICTURE.finditer(data, palette_end):
        if struct.unpack_from("<4H", data, found.end()) == (0, 0, width, height):
            control = _GRAPHIC_CONTROL.findall(data, palette_end, found.start())
            # A control block within the skipped part could be that of an earlier, smaller frame.
            if len(control) <= 1:
                return b"".join([data[:palette_end], *control, data[found.start() :]])
            break
    return data
