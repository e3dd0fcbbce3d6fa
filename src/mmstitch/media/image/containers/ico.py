"""An icon's directory. Pillow decodes an icon in order to open it, so a PNG is taken out."""

import io

from PIL import IcoImagePlugin

from mmstitch.media.image.containers import png


def largest_icon(data: bytes) -> bytes:
    """The largest picture, in its most colours: a PNG file, or an icon with that one bitmap."""
    entries = IcoImagePlugin.IcoFile(io.BytesIO(data)).entry
    best = max(entries, key=lambda entry: (entry.square, entry.color_depth))
    if data.startswith(png.SIGNATURE, best.offset):
        return data[best.offset :]
    # The entry's own bytes end with the offset. The one entry moves up, and the bitmap stays.
    directory = data[6 : 6 + 16 * len(entries)]
    rows = [directory[start : start + 16] for start in range(0, len(directory), 16)]
    row = next(row for row in rows if int.from_bytes(row[12:], "little") == best.offset)
    return data[:4] + b"\1\0" + row + data[22:]
