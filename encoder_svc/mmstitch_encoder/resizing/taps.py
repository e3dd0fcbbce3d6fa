"""The integer weights with which Pillow resamples one axis of an 8-bit picture.

They are computed in float64, in the same order of operations as Pillow's. Another order could
round a weight the other way.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from PIL.Image import Resampling

WEIGHT_BITS = 22  # after the binary point. With 8 for a sample and 2 for overshoot, sums fit int32.

_Floats = npt.NDArray[np.float64]


class Taps(NamedTuple):
    """Output pixel i is the sum over t of weights[t, i] times input pixel sources[t, i]."""

    sources: npt.NDArray[np.int32]
    weights: npt.NDArray[np.int32]


class _Filter(NamedTuple):
    radius: int
    weigh: Callable[[_Floats], _Floats]  # takes signed distances from the centre


def _triangle(offset: _Floats) -> _Floats:
    x = np.abs(offset)
    return np.where(x < 1, 1 - x, 0)


def _catmull_rom(offset: _Floats) -> _Floats:
    x = np.abs(offset)
    inner = (1.5 * x - 2.5) * x * x + 1
    outer = (((x - 5) * x + 8) * x - 4) * -0.5
    return np.where(x < 1, inner, np.where(x < 2, outer, 0))


def _lanczos(offset: _Floats) -> _Floats:
    is_inside = (offset >= -3) & (offset < 3)
    return np.where(is_inside, np.sinc(offset) * np.sinc(offset / 3), 0)


FILTERS = {
    Resampling.BILINEAR: _Filter(1, _triangle),
    Resampling.BICUBIC: _Filter(2, _catmull_rom),
    Resampling.LANCZOS: _Filter(3, _lanczos),
}


def compute_taps(old_length: int, new_length: int, resample: Resampling) -> Taps:
    """Both arrays are (taps, new_length). A tap outside the picture has the weight 0."""
    radius, weigh = FILTERS[resample]
    scale = old_length / new_length
    stretch = max(scale, 1)  # when shrinking, the filter widens to avoid aliasing
    reach = radius * stretch
    centres = (np.arange(new_length) + 0.5) * scale
    firsts = np.maximum((centres - reach + 0.5).astype(np.int32), 0)
    ends = np.minimum((centres + reach + 0.5).astype(np.int32), old_length)

    sources = firsts + np.arange((ends - firsts).max(), dtype=np.int32)[:, None]
    weights = weigh((sources - centres + 0.5) * (1 / stretch))
    weights[sources >= ends] = 0
    weights /= weights.cumsum(axis=0)[-1]  # cumsum adds in order, and sum does not
    rounded = np.trunc(weights * 2**WEIGHT_BITS + np.copysign(0.5, weights))
    return Taps(np.minimum(sources, old_length - 1), rounded.astype(np.int32))
