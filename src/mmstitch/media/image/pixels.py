"""Decoded pixels as a numpy array, and Pillow's view of the same memory."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from PIL import Image

from mmstitch.types.layout import Size

# (height, width, 4): red, green, blue and an unused byte, which is Pillow's own layout.
# It may be a cropped, mirrored or transposed view.
Pixels = npt.NDArray[np.uint8]

BYTES_PER_PIXEL = 4


class MemoryOrder(NamedTuple):
    """A view of pixels, as contiguous memory plus the flips and then the transpose to apply."""

    pixels: Pixels  # contiguous
    mirrored_axes: tuple[int, ...]
    is_transposed: bool


def size_of(pixels: Pixels) -> Size:
    return Size(pixels.shape[1], pixels.shape[0])


def decoded_bytes(size: Size) -> int:
    return size.pixels * BYTES_PER_PIXEL


def in_memory_order(view: Pixels) -> MemoryOrder:
    """Undo a view's flips and transpose, to apply them after a resize. Only a crop is copied."""
    is_transposed = abs(view.strides[0]) < abs(view.strides[1])
    if is_transposed:
        view = view.swapaxes(0, 1)
    mirrored_axes = tuple(axis for axis in (0, 1) if view.strides[axis] < 0)
    pixels = np.ascontiguousarray(np.flip(view, mirrored_axes))
    return MemoryOrder(pixels, mirrored_axes, is_transposed)


def as_pillow(pixels: Pixels, mode: str = "RGB", bottom_up: bool = False) -> Image.Image:
    """A Pillow image over contiguous pixels. Writing to it writes to them.

    Image.frombuffer would copy for RGB, and its RGBX takes a third longer to resize.
    """
    size = size_of(pixels)
    layout = (mode, size.width * BYTES_PER_PIXEL, -1 if bottom_up else 1)
    memory = Image.core.map_buffer(pixels.data, size, "raw", 0, layout)  # type: ignore[attr-defined]
    return Image.Image()._new(memory)


def from_pillow(image: Image.Image) -> Pixels:
    """A copy of an RGB image's pixels."""
    pixels = np.empty((image.height, image.width, BYTES_PER_PIXEL), np.uint8)
    as_pillow(pixels).paste(image)
    return pixels


def to_rgb(pixels: Pixels) -> npt.NDArray[np.uint8]:
    """(height, width, 4) -> (height, width, 3), contiguous.

    A copy of all three channels at once is far slower, and Pillow's would hold the GIL.
    """
    in_order = np.ascontiguousarray(pixels.view(np.uint32)).view(np.uint8)  # a pixel at a time
    rgb = np.empty((*pixels.shape[:2], 3), np.uint8)
    for channel in range(3):
        rgb[..., channel] = in_order[..., channel]
    return rgb
