"""The decoder writes into reused buffers, which may still hold another caller's picture."""

import random

import numpy as np
import pytest

from mmstitch.errors import InvalidImageError
from mmstitch.media.image.decode import decode_into, upright
from mmstitch.media.image.pixels import decoded_bytes
from tests.support.pictures import (
    MANIFEST,
    SAMPLES,
    as_file,
    damaged_samples,
    decode,
    opened,
    picture,
    read_header,
)
from tests.support.resizing import IS_PILLOW_13

GOOD = [name for name, sample in MANIFEST.items() if sample["expect"] == "ok"]


def decoded_over(shade, data):
    """All four bytes of each pixel, from a buffer that was full of one shade."""
    return decode(data, read_header(data), shade)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_the_pixels_are_in_the_callers_buffer(format):
    data = as_file(picture(30, 20), format)
    header = read_header(data)
    buffer = np.empty(decoded_bytes(header.size), np.uint8)
    decode_into(buffer.data, data, header)
    pixels = upright(buffer.data, header)
    assert np.shares_memory(pixels, buffer)
    np.testing.assert_array_equal(pixels[..., :3], opened(data))


@pytest.mark.parametrize("name", GOOD)
def test_a_sample_leaves_nothing_of_the_earlier_picture(name):
    data = (SAMPLES / name).read_bytes()
    np.testing.assert_array_equal(decoded_over(77, data), decoded_over(255, data))


def test_a_damaged_sample_leaves_nothing_of_the_earlier_picture():
    pictures = 0
    for data in damaged_samples(random.Random(2), 600):
        try:
            if read_header(data).size.pixels > 1_000_000:
                continue
            pixels = decoded_over(77, data)
        except InvalidImageError:
            continue
        # Before 13, Pillow itself fills the rest of a broken fax strip from uninitialised memory.
        if not IS_PILLOW_13 and opened(data).format == "TIFF":
            continue
        np.testing.assert_array_equal(pixels, decoded_over(255, data))
        pictures += 1
    assert pictures > 50
