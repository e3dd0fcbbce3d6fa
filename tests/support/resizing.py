"""Cases for the resizers, with Pillow's own `Image.resize` as their judge."""

import hashlib
import random
from typing import NamedTuple

import numpy as np
import PIL
from PIL import Image
from PIL.Image import Resampling

from mmstitch import Size

IS_PILLOW_13 = int(PIL.__version__.partition(".")[0]) >= 13
DEVICE_FILTERS = (Resampling.BILINEAR, Resampling.BICUBIC, Resampling.LANCZOS)


class Pinned(NamedTuple):
    """The `digest` of what Pillow 13.0.0's `Image.resize` makes of `noise(source)`."""

    source: Size
    size: Size
    resample: Resampling
    digest: str


PINNED = [
    # Tall pictures, whose height Pillow 13 resizes first, and Pillow 12 last.
    Pinned(Size(120, 500), Size(48, 200), Resampling.BILINEAR, "4fba2504627341ab"),
    Pinned(Size(90, 400), Size(64, 64), Resampling.BICUBIC, "3c8bf59fd743ab20"),
    Pinned(Size(300, 900), Size(128, 384), Resampling.LANCZOS, "08962efb369f1f43"),
    Pinned(Size(40, 300), Size(96, 96), Resampling.BICUBIC, "eea0709769ca9fba"),
    # On each side of the rule: it loses twice as many rows as columns, and then one more.
    Pinned(Size(100, 200), Size(70, 140), Resampling.BICUBIC, "35388c78a42a5df3"),
    Pinned(Size(100, 200), Size(70, 139), Resampling.BICUBIC, "8c3db760c3458bfd"),
    # A strip, whose height Pillow 12 resizes first, and Pillow 13 last.
    Pinned(Size(9, 1000), Size(4, 995), Resampling.BILINEAR, "ef16b3735316a582"),
    # A wide picture, on which they agree.
    Pinned(Size(400, 300), Size(128, 96), Resampling.LANCZOS, "47c68a409375f0a7"),
]


def noise(size):
    """(height, width, 4), the same with every version of numpy. The unused byte is noise too."""
    data = hashlib.shake_128(f"{size.width}x{size.height}".encode()).digest(size.pixels * 4)
    return np.frombuffer(bytearray(data), np.uint8).reshape(size.height, size.width, 4)


def digest(pixels):
    return hashlib.sha256(pixels[..., :3].tobytes()).hexdigest()[:16]


def random_resizes(count):
    """Pairs of sizes. Each side shrinks, grows or stays, and may be a single pixel."""
    choose = random.Random(0)

    def side():
        longest = choose.choice([1, 4, 40, 300, 300])
        return choose.randint(1, longest)

    for _ in range(count):
        source = Size(side(), side())
        width = choose.choice([side(), side(), side(), source.width])
        height = choose.choice([side(), side(), side(), source.height])
        yield source, Size(width, height)


def assert_resizes_as_pillow(resize, pixels, size, resample, image=None):
    """`image` is the same picture as `pixels`, where a test has made it by other means."""
    if image is None:
        image = Image.fromarray(pixels[..., :3])
    before = pixels.copy()
    actual = resize(pixels, size, resample)
    case = f"{resample.name} from {image.size} to {size}, with strides {pixels.strides}"
    assert actual.shape == (size.height, size.width, 4), case
    assert np.array_equal(pixels, before), case
    # An older Pillow is no judge of a picture that loses height. PINNED has those.
    if IS_PILLOW_13 or size.height >= image.height or size.width == image.width:
        assert np.array_equal(actual[..., :3], image.resize(size, resample)), case
