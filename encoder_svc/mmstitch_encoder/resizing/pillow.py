"""Resizing on the CPU, by Pillow."""

from PIL.Image import Resampling, Transpose

from mmstitch.media.image.pixels import Pixels, as_pillow, from_pillow, in_memory_order, size_of
from mmstitch.types.layout import Size
from mmstitch_encoder.resizing.base import passes


def resize_with_pillow(pixels: Pixels, size: Size, resample: Resampling) -> Pixels:
    """One axis at a time, so that every version of Pillow gives the same values.

    A photo that is stored on its side is turned after the resize, when it is small.
    """
    if size_of(pixels) == size:
        return pixels
    stored = in_memory_order(pixels)
    image = as_pillow(stored.pixels, bottom_up=0 in stored.mirrored_axes)
    for axis, length in passes(stored, size):
        # An axis is mirrored before its own pass, because a filter's rounding is not symmetric.
        if axis == 1 and 1 in stored.mirrored_axes:
            image = image.transpose(Transpose.FLIP_LEFT_RIGHT)
        new_size = (length, image.height) if axis == 1 else (image.width, length)
        if new_size != image.size:
            image = image.resize(new_size, resample)
    if stored.is_transposed:
        image = image.transpose(Transpose.TRANSPOSE)
    return from_pillow(image)
