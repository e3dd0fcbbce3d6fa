"""OpenCV's cubic resize of float pixels, which mistral-common uses.

Unlike Pillow's, it reads four pixels an axis however much it shrinks, and it neither rounds nor
clips its results.
"""

import numpy as np
import numpy.typing as npt

from mmstitch.media.image.pixels import Pixels, size_of
from mmstitch.types.layout import Size

_SHARPNESS = -0.75  # the kernel's "a". Pillow's is -0.5.
_TAP_OFFSETS = np.arange(-1, 3)
_BAND_LINES = 32  # of the result at a time, so that no float copy of the whole image is made

_Floats = npt.NDArray[np.float32]


def resize_like_opencv(pixels: Pixels, size: Size) -> _Floats:
    """-> (height, width, 3), on the scale of 0 to 255."""
    source = size_of(pixels)
    lines, line_weights = _taps(source.height, size.height)
    columns, column_weights = _taps(source.width, size.width)
    resized = np.empty((size.height, size.width, 3), np.float32)
    for top in range(0, size.height, _BAND_LINES):
        band = slice(top, top + _BAND_LINES)
        needed, places = np.unique(lines[band], return_inverse=True)
        taken = pixels[needed]  # (needed lines, source width, 4)
        narrowed = sum(
            taken.take(columns[:, tap], axis=1) * column_weights[:, tap, None] for tap in range(4)
        )
        # (band, 4 taps, width, 4 channels) -> (band, width, 4 channels)
        gathered = np.asarray(narrowed)[places.reshape(-1, 4)]
        resized[band] = np.einsum("ltwc,lt->lwc", gathered, line_weights[band])[..., :3]
    return resized


def _taps(source: int, target: int) -> tuple[npt.NDArray[np.intp], _Floats]:
    """For each result along one axis, its four sources and their weights. Both are (target, 4)."""
    centres = (np.arange(target) + 0.5) * (source / target) - 0.5
    sources = np.floor(centres).astype(np.intp)[:, None] + _TAP_OFFSETS
    distance = np.abs(sources - centres[:, None])
    a = _SHARPNESS
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.where(distance <= 1, near, far).astype(np.float32)
    return sources.clip(0, source - 1), weights  # beyond an edge, its pixel repeats
