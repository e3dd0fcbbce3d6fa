"""A frame's resize against torchvision's, which this environment lacks: its output is recorded."""

import hashlib

import numpy as np
import pytest
from PIL.Image import Resampling

from mmstitch import Size
from mmstitch_encoder.resizing.frames import resize_frame

NOISE = hashlib.shake_128(b"frame").digest(90 * 160 * 3)
DOWN, UP_AND_DOWN = [Size(56, 28)], [Size(256, 144), Size(64, 64)]


# The digests are of torchvision 0.28's `transforms.v2.functional.resize`, with `antialias=True`.
@pytest.mark.parametrize(
    ("resample", "sizes", "digest"),
    [
        (Resampling.BICUBIC, DOWN, "99c8af6c1ac5b357"),
        (Resampling.BICUBIC, UP_AND_DOWN, "7c2b13052485a49d"),
        (Resampling.LANCZOS, DOWN, "64e480f9297475a0"),
        (Resampling.LANCZOS, UP_AND_DOWN, "313a8817ad589b2a"),
    ],
)
def test_the_pixels_are_exactly_torchvisions(resample, sizes, digest):
    frame = np.frombuffer(NOISE, np.uint8).reshape(90, 160, 3).copy()
    resized = resize_frame(frame, sizes, resample)
    assert hashlib.sha256(resized.numpy()).hexdigest().startswith(digest)
