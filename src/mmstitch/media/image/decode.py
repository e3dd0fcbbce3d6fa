"""From a file's bytes to 8-bit RGB. Only the encoder's media workers decode.

The decoder writes into a buffer that its caller provides, and the pixels stay as the file stores
them. So the buffer and the file's Header are all that has to pass from one process to another.
"""

import numpy as np
from PIL import Image, ImageFile

from mmstitch.errors import InvalidImageError
from mmstitch.media.image.completeness import checking_for_gaps
from mmstitch.media.image.file import (
    DamagedImageError,
    OpenFile,
    open_file,
    reading,
    reopen_repaired,
)
from mmstitch.media.image.header import Header
from mmstitch.media.image.modes import convert_into, require_displayable, scale_colour_key
from mmstitch.media.image.pixels import BYTES_PER_PIXEL, Pixels, as_pillow, size_of
from mmstitch.media.image.resolution import pixel_aspect
from mmstitch.media.image.samples import read_samples, write_samples
from mmstitch.types.layout import Size

_OPAQUE = 255
# Pillow's readers for these fill the memory that the image already has.
_DECODE_IN_PLACE = ("JPEG", "MPO", "PNG")
# By EXIF orientation: the axes of the stored pixels to mirror. From 5 on, a transpose follows.
_MIRRORED_AXES = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}
_FIRST_TRANSPOSED = 5


def decode_into(buffer: memoryview, data: bytes, header: Header) -> None:
    """Fill a buffer of `decoded_bytes` with the first frame, with alpha over white."""
    target = _as_stored(buffer, header)
    file = open_file(data)
    if not file.is_repaired:
        try:
            return _decode(target, file)
        except DamagedImageError:
            if file.format.repair is None:
                raise
    file = reopen_repaired(file)  # which frees what the first try took
    return _decode(target, file)


def upright(buffer: memoryview, header: Header) -> Pixels:
    """A view of what `decode_into` wrote, as the picture is displayed."""
    pixels = np.flip(_as_stored(buffer, header), _MIRRORED_AXES[header.orientation])
    return pixels.swapaxes(0, 1) if header.orientation >= _FIRST_TRANSPOSED else pixels


def _as_stored(buffer: memoryview, header: Header) -> Pixels:
    width, height = header.size
    if header.orientation >= _FIRST_TRANSPOSED:
        width, height = height, width
    return np.frombuffer(buffer, np.uint8).reshape(height, width, BYTES_PER_PIXEL)


def _decode(target: Pixels, file: OpenFile) -> None:
    image = file.image
    require_displayable(image)
    is_stretched = pixel_aspect(image) != 1
    with reading(file.format):
        samples = read_samples(file)
        if samples is None and _load(file, target):
            return
        size = size_of(samples.array) if samples else Size(*image.size)
        if size != size_of(target) and not is_stretched:
            raise InvalidImageError(
                f"the {file.format.name} file's header says {size_of(target)}, "
                f"but its pixels are {size}"
            )
        pixels = target
        if size != size_of(target):
            pixels = np.zeros((size.height, size.width, BYTES_PER_PIXEL), np.uint8)
        if samples:
            write_samples(pixels, samples)
            pixels[..., 3] = _OPAQUE  # the buffer may still hold someone else's picture
        else:
            convert_into(pixels, image)
        if pixels is not target:
            stretched = as_pillow(pixels).resize(size_of(target), Image.Resampling.BICUBIC)
            as_pillow(target).paste(stretched)


def _load(file: OpenFile, target: Pixels) -> bool:
    """Decode with Pillow, into `target` if it can be. Returns whether that needs nothing more."""
    image = file.image
    scale_colour_key(image)
    memory = None
    if _can_decode_in_place(image, target):
        target.fill(0)  # it may still hold someone else's picture
        memory = image.im = as_pillow(target, image.mode).im
    with checking_for_gaps(file):
        image.load()
    if image.im is not memory:
        return False
    if image.mode == "RGBA":  # as most screenshots are, with nothing transparent in them
        return bool(target[..., 3].min() == _OPAQUE)
    return not image.has_transparency_data


def _can_decode_in_place(image: ImageFile.ImageFile, target: Pixels) -> bool:
    fits = image.mode in ("RGB", "RGBA") and image.size == size_of(target)
    # Pillow refuses a file without pixel data, but not if the image has memory already.
    has_pixel_data = bool(image.tile)
    return fits and has_pixel_data and image.format in _DECODE_IN_PLACE
