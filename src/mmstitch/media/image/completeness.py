"""Refuses a JPEG or a PNG that ends properly, but before its last pixel.

Pillow accepts both, and leaves the rest grey or blank. A thorough check costs a second pass over
the file, so it is made only where the last pixel looks as if it was never decoded.

It also refuses a PCX that is cut within its palette, whose colours Pillow takes for greys.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageFile

from mmstitch.media.image.containers import jpeg, png
from mmstitch.media.image.file import OpenFile

_JPEG_FILL = (127, 128)  # a block without data is 128, and Pillow inverts CMYK
_MARK = 0x5B  # any shade that is rare in a corner
_PCX_PALETTE_BYTES = 769  # a marker, and 256 colours


@contextmanager
def checking_for_gaps(file: OpenFile) -> Iterator[None]:
    """Load the image within the block. Raises EOFError if it lacks pixels."""
    image = file.image
    if file.format.reader == "PNG" and image.tile:
        ImageFile.ImageFile.load_prepare(image)  # allocates; PNG's own must run only once
        last = _last_decoded_pixel(image)
        bands = len(image.getbands())
        image.im.putpixel(last, _MARK if bands == 1 else (_MARK,) * bands)
        mark = image.im.getpixel(last)
        yield
        if image.im.getpixel(last) == mark and not png.has_every_row(file.data):
            raise EOFError("the pixel data ends before the last row")
        return
    if file.format.reader == "PCX" and image.mode == "L" and _lacks_pcx_palette(file.data):
        raise EOFError("its palette is missing")
    yield
    if file.format.reader == "JPEG":
        corner = image.crop((image.width - 1, image.height - 1, *image.size))
        if all(shade in _JPEG_FILL for shade in corner.tobytes()) and jpeg.ends_early(file.data):
            raise EOFError("a scan ends before its last block")


def _lacks_pcx_palette(data: bytes) -> bool:
    """An 8-bit file ends with its palette, unless its header says that it is grey."""
    is_grey = data[68:70] == b"\2\0"
    return not is_grey and not data[-_PCX_PALETTE_BYTES:].startswith(b"\x0c")


def _last_decoded_pixel(image: Image.Image) -> tuple[int, int]:
    """Of a PNG. Interlacing ends with the odd rows or, if there are none, the odd columns."""
    right, bottom = image.width - 1, image.height - 1
    if not image.info.get("interlace"):
        return right, bottom
    if bottom:
        return right, (bottom - 1) | 1
    return max(0, (right - 1) | 1), 0
