"""The decoded image that a tower cuts into pieces."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from PIL.Image import Resampling

from mmstitch.media.image.pixels import BYTES_PER_PIXEL, Pixels, size_of, to_rgb
from mmstitch.types.layout import Size
from mmstitch_encoder.resizing.base import Resize
from mmstitch_encoder.resizing.pillow import resize_with_pillow

Colour = tuple[int, int, int]  # red, green and blue, from 0 to 255


@dataclass(frozen=True, eq=False)
class Picture:
    """An upright 8-bit RGB image. Crops and transposes are views of the same memory."""

    pixels: Pixels
    resizer: Resize = resize_with_pillow

    @property
    def size(self) -> Size:
        return size_of(self.pixels)

    def resize(self, size: Size, resample: Resampling) -> Self:
        return replace(self, pixels=self.resizer(self.pixels, size, resample))

    def crop(self, left: int, top: int, right: int, bottom: int) -> Self:
        return replace(self, pixels=self.pixels[top:bottom, left:right])

    def transpose(self) -> Self:
        return replace(self, pixels=self.pixels.swapaxes(0, 1))

    def centre_on(self, canvas: Size, fill: int | Colour, round_to_even: bool = False) -> Self:
        """Pad it to `canvas` with a grey or a colour. Half a pixel rounds down, or to even."""
        width, height = self.size
        to_pixels = round if round_to_even else int
        left = to_pixels((canvas.width - width) / 2)
        top = to_pixels((canvas.height - height) / 2)
        pixel = fill if isinstance(fill, int) else (*fill, 0)
        padded = np.full((canvas.height, canvas.width, BYTES_PER_PIXEL), pixel, np.uint8)
        padded[top : top + height, left : left + width] = self.pixels
        return replace(self, pixels=padded)

    def to_tensor(self) -> torch.Tensor:
        """A copy: (height, width, 3) in uint8."""
        return torch.from_numpy(to_rgb(self.pixels))
