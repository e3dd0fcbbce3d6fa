"""The resize on a real GPU. tests/encoder/test_resizing.py runs the same code on the CPU."""

import numpy as np
import pytest
import torch

from mmstitch import Size
from mmstitch_encoder.resizing.device import DeviceResize, choose_resize
from tests.support.resizing import (
    DEVICE_FILTERS,
    PINNED,
    assert_resizes_as_pillow,
    digest,
    noise,
    random_resizes,
)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_the_gpu_is_chosen_and_gives_pillows_values():
    resize = choose_resize(torch.device("cuda"))
    assert isinstance(resize, DeviceResize)
    for pinned in PINNED:
        actual = resize.on_device(noise(pinned.source), pinned.size, pinned.resample)
        assert digest(actual) == pinned.digest
    photo = (Size(4032, 3024), Size(1536, 1152))
    for resample in DEVICE_FILTERS:
        for turns, (source, size) in enumerate([photo, photo, *random_resizes(60)]):
            pixels = np.rot90(noise(source), turns)
            assert_resizes_as_pillow(resize.on_device, pixels, size, resample)
