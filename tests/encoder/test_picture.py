"""A Picture's views and copies, beside the same steps in Pillow."""

import numpy as np
from PIL import Image, ImageOps
from PIL.Image import Resampling, Transpose

from mmstitch import Size
from mmstitch.media.image.pixels import from_pillow
from mmstitch_encoder.picture import Picture
from tests.support.pictures import picture

IMAGE = picture(30, 20)


def test_crops_and_transposes_are_pillows_and_copy_nothing():
    whole = Picture(from_pillow(IMAGE))
    view = whole.crop(3, 5, 24, 19).transpose().crop(1, 2, 9, 20)
    expected = IMAGE.crop((3, 5, 24, 19)).transpose(Transpose.TRANSPOSE).crop((1, 2, 9, 20))
    assert view.size == expected.size
    assert np.shares_memory(view.pixels, whole.pixels)
    np.testing.assert_array_equal(view.to_tensor(), expected)


def test_a_tensor_outlives_the_reuse_of_the_pictures_buffer():
    pixels = from_pillow(IMAGE)
    tensor = Picture(pixels).resize(Size(30, 20), Resampling.BICUBIC).to_tensor()
    pixels.fill(0)
    np.testing.assert_array_equal(tensor, IMAGE)


def test_half_a_spare_pixel_rounds_down_or_to_even():
    content, canvas, grey = Picture(from_pillow(IMAGE)), Size(33, 20), (127, 127, 127)
    down = Image.new("RGB", canvas, grey)
    down.paste(IMAGE, (1, 0))
    np.testing.assert_array_equal(content.centre_on(canvas, 127).to_tensor(), down)
    to_even = content.centre_on(canvas, 127, round_to_even=True)
    np.testing.assert_array_equal(to_even.to_tensor(), ImageOps.pad(IMAGE, canvas, color=grey))
