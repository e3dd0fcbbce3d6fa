"""Resizing on the tower's device, with Pillow's integer arithmetic.

It uses only gathers and elementwise integer operations. CUDA has no integer matrix product.
"""

import logging

import numpy as np
import torch
from PIL.Image import Resampling

from mmstitch.media.image.pixels import BYTES_PER_PIXEL, Pixels, in_memory_order, size_of
from mmstitch.types.layout import Size
from mmstitch_encoder.resizing.base import Resize, passes
from mmstitch_encoder.resizing.pillow import resize_with_pillow
from mmstitch_encoder.resizing.taps import FILTERS, WEIGHT_BITS, compute_taps
from mmstitch_encoder.transfers import to_device, to_host

logger = logging.getLogger(__name__)

# Larger pictures stay on the CPU. torch would keep their pinned staging memory for good.
_MAX_PIXELS = 2**26
# So do those that shrink further, because each tap is two kernel launches.
_MAX_SHRINK = 64
# For the check at start-up: shrinking with either pass first, and growing.
_CHECK_SOURCE = Size(211, 397)
_CHECK_SIZES = (Size(64, 131), Size(190, 56), Size(333, 500))


class DeviceResize:
    """A Resize. What the device is not suited for, or has no memory for, goes to Pillow."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __call__(self, pixels: Pixels, size: Size, resample: Resampling) -> Pixels:
        old_size = size_of(pixels)
        shrink = max(old_size.width / size.width, old_size.height / size.height)
        is_suited = resample in FILTERS and old_size.pixels <= _MAX_PIXELS and shrink <= _MAX_SHRINK
        if is_suited and old_size != size:
            try:
                return self.on_device(pixels, size, resample)
            except torch.OutOfMemoryError:
                logger.warning("resizing a picture of %s on the CPU: the device is full", old_size)
        return resize_with_pillow(pixels, size, resample)

    def on_device(self, pixels: Pixels, size: Size, resample: Resampling) -> Pixels:
        """The pixels go there as they are stored, and come back upright."""
        stored = in_memory_order(pixels)
        values = to_device(torch.from_numpy(stored.pixels), self._device)
        if stored.mirrored_axes:
            values = values.flip(stored.mirrored_axes)
        for axis, length in passes(stored, size):
            if values.shape[axis] != length:
                values = self._resample_axis(values, axis, length, resample)
        if stored.is_transposed:
            values = values.transpose(0, 1).contiguous()
        return to_host(values).numpy()

    def _resample_axis(
        self, values: torch.Tensor, axis: int, length: int, resample: Resampling
    ) -> torch.Tensor:
        """(height, width, 4) in uint8, with the side of `axis` brought to `length`."""
        taps = compute_taps(values.shape[axis], length, resample)
        sources = to_device(torch.from_numpy(taps.sources), self._device)
        weights = to_device(torch.from_numpy(taps.weights), self._device)
        # (taps, length) -> (taps, length, 1, 1) or (taps, length, 1), to broadcast over the rest
        weights = weights[:, :, None, None] if axis == 0 else weights[:, :, None]
        shape = list(values.shape)
        shape[axis] = length
        half = 1 << (WEIGHT_BITS - 1)
        sums = torch.full(shape, half, dtype=torch.int32, device=self._device)
        # A gather is faster with one element for each pixel than with four.
        packed = values.view(torch.int32)
        for tap_sources, tap_weights in zip(sources, weights, strict=True):
            sums.addcmul_(packed.index_select(axis, tap_sources).view(torch.uint8), tap_weights)
        return sums.bitwise_right_shift_(WEIGHT_BITS).clamp_(0, 255).to(torch.uint8)


def choose_resize(device: torch.device) -> Resize:
    """The GPU, if it gives exactly Pillow's values. On a CPU, Pillow is the faster."""
    if device.type == "cpu":
        return resize_with_pillow
    resize = DeviceResize(device)
    if problem := find_difference(resize):
        logger.warning("resizing on the CPU, because on %s %s", device, problem)
        return resize_with_pillow
    return resize


def find_difference(resize: DeviceResize) -> str | None:
    """How the device's resize departs from Pillow's on some noise, if it does."""
    shape = (_CHECK_SOURCE.height, _CHECK_SOURCE.width, BYTES_PER_PIXEL)
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for pixels in (noise, np.rot90(noise)):
        for resample in FILTERS:
            for size in _CHECK_SIZES:
                try:
                    actual = resize.on_device(pixels, size, resample)
                except RuntimeError as error:
                    return f"it fails: {error}"
                expected = resize_with_pillow(pixels, size, resample)
                if not np.array_equal(actual[..., :3], expected[..., :3]):
                    return f"{resample.name.lower()} gives other values than Pillow"
    return None
