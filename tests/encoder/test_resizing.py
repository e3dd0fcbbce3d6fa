"""Both resizers beside Pillow's own. The one for the device runs on the CPU here."""

import random

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from PIL.Image import Resampling
from torch.utils._python_dispatch import TorchDispatchMode

from mmstitch import Size
from mmstitch_encoder.resizing import device
from mmstitch_encoder.resizing.device import DeviceResize, choose_resize, find_difference
from mmstitch_encoder.resizing.pillow import resize_with_pillow
from tests.support.pictures import as_file, decode, opened, read_header
from tests.support.resizing import (
    DEVICE_FILTERS,
    PINNED,
    assert_resizes_as_pillow,
    digest,
    noise,
    random_resizes,
)

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
# `on_device` never hands a picture over to Pillow.
RESIZERS = {"pillow": resize_with_pillow, "torch": DeviceResize(CPU).on_device}
OTHER_FILTERS = [resample for resample in Resampling if resample not in DEVICE_FILTERS]

each_resizer = pytest.mark.parametrize("resize", RESIZERS.values(), ids=RESIZERS)
each_filter = pytest.mark.parametrize("resample", DEVICE_FILTERS, ids=lambda r: r.name)


class Operations(TorchDispatchMode):
    """Records the name of each torch operation, and the dtypes of its tensors."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            dtypes = [argument.dtype for argument in args if isinstance(argument, torch.Tensor)]
            self.seen.add((operation.overloadpacket.__name__, *dtypes))
        return operation(*args, **(kwargs or {}))


@pytest.fixture
def gpu_is_the_cpu(monkeypatch):
    monkeypatch.setattr(device, "DeviceResize", lambda _: DeviceResize(CPU))


def fail_with(monkeypatch, error):
    def failing(*_):
        raise error

    monkeypatch.setattr(torch.Tensor, "addcmul_", failing)


@each_resizer
@each_filter
def test_any_size_to_any_size_gives_pillows_values(resize, resample):
    for source, size in random_resizes(150):
        assert_resizes_as_pillow(resize, noise(source), size, resample)


@each_resizer
@each_filter
def test_a_side_as_long_as_a_photos_gives_pillows_values(resize, resample):
    for old, new in [(4032, 2048), (3024, 1153), (16320, 896), (1080, 1536)]:
        assert_resizes_as_pillow(resize, noise(Size(old, 16)), Size(new, 16), resample)
        assert_resizes_as_pillow(resize, noise(Size(16, old)), Size(16, new), resample)


@each_resizer
@each_filter
def test_overshoot_at_hard_edges_is_clipped_as_pillow_clips_it(resize, resample):
    black_or_white = noise(Size(40, 30)) // 128 * 255
    assert_resizes_as_pillow(resize, black_or_white, Size(97, 71), resample)


@each_resizer
@pytest.mark.parametrize("pinned", PINNED, ids=lambda p: f"{p.source} to {p.size}")
def test_every_version_of_pillow_gives_pillow_13s_values(resize, pinned):
    pixels = noise(pinned.source)
    stored_on_its_side = np.rot90(np.rot90(pixels).copy(), -1)
    for view in (pixels, stored_on_its_side):
        assert digest(resize(view, pinned.size, pinned.resample)) == pinned.digest


@each_resizer
@each_filter
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_resized_as_if_it_were_turned_upright_first(resize, resample, orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    for source, size in random_resizes(30):
        data = as_file(Image.fromarray(noise(source)[..., :3]), exif=tags)
        upright = ImageOps.exif_transpose(opened(data))
        assert_resizes_as_pillow(resize, decode(data, read_header(data)), size, resample, upright)


@each_resizer
@each_filter
def test_a_crop_is_resized_without_the_pixels_around_it(resize, resample):
    choose = random.Random(0)
    for source, size in random_resizes(60):
        whole = np.rot90(noise(source), choose.randrange(4))
        top, bottom = sorted(choose.sample(range(whole.shape[0] + 1), 2))
        left, right = sorted(choose.sample(range(whole.shape[1] + 1), 2))
        assert_resizes_as_pillow(resize, whole[top:bottom, left:right], size, resample)


@pytest.mark.parametrize("resample", OTHER_FILTERS, ids=lambda r: r.name)
def test_the_other_filters_go_to_pillow(resample):
    with Operations() as operations:
        for turns, (source, size) in enumerate(random_resizes(60)):
            pixels = np.rot90(noise(source), turns)
            assert_resizes_as_pillow(DeviceResize(CPU), pixels, size, resample)
    assert not operations.seen


@pytest.mark.parametrize(("width", "is_on_device"), [(640, True), (641, False)])
def test_a_picture_that_shrinks_more_than_64_times_goes_to_pillow(width, is_on_device):
    pixels = noise(Size(width, 8))
    with Operations() as operations:
        assert_resizes_as_pillow(DeviceResize(CPU), pixels, Size(10, 8), Resampling.BICUBIC)
    assert bool(operations.seen) == is_on_device


def test_a_picture_goes_to_pillow_when_the_device_is_full(monkeypatch, caplog):
    fail_with(monkeypatch, torch.OutOfMemoryError())
    pixels = noise(Size(30, 20))
    assert_resizes_as_pillow(DeviceResize(CPU), pixels, Size(17, 25), Resampling.BICUBIC)
    assert "the device is full" in caplog.text


def test_the_device_is_asked_only_for_what_cuda_can_do_with_integers():
    """Each has a CUDA kernel in torch's native_functions.yaml, and these dtypes in its OpInfo.

    A CPU also has matrix products and convolutions of integers, so no other test would notice.
    """
    uint8, int32 = torch.uint8, torch.int32
    cuda_has = {
        ("_to_copy", int32),
        ("addcmul_", int32, uint8, int32),
        ("bitwise_right_shift_", int32),
        ("clamp_", int32),
        ("clone", uint8),
        ("flip", uint8),
        ("full",),
        ("index_select", int32, int32),
    }
    with Operations() as operations:
        DeviceResize(CPU)(np.rot90(noise(Size(30, 20))), Size(9, 11), Resampling.LANCZOS)
    assert operations.seen == cuda_has


def test_a_cpu_resizes_with_pillow():
    assert choose_resize(CPU) is resize_with_pillow


def test_a_device_that_gives_pillows_values_is_chosen(gpu_is_the_cpu):
    assert find_difference(DeviceResize(CPU)) is None
    assert isinstance(choose_resize(CUDA), DeviceResize)


def test_a_device_that_rounds_otherwise_is_passed_over(gpu_is_the_cpu, monkeypatch, caplog):
    def through_float32(sums, samples, weights):
        return sums.copy_(sums.float() + samples.float() * weights.float())

    monkeypatch.setattr(torch.Tensor, "addcmul_", through_float32)
    assert choose_resize(CUDA) is resize_with_pillow
    assert "gives other values than Pillow" in caplog.text


@pytest.mark.parametrize("kind", [RuntimeError, NotImplementedError, torch.OutOfMemoryError])
def test_a_device_that_fails_is_passed_over(gpu_is_the_cpu, monkeypatch, caplog, kind):
    fail_with(monkeypatch, kind("no kernel for 'Int'"))
    assert choose_resize(CUDA) is resize_with_pillow
    assert "it fails: no kernel for 'Int'" in caplog.text
