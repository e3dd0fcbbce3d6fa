"""Resizes a video's frames as transformers does, which is by torchvision and not by Pillow.

torchvision calls torch's antialiased resize of 8-bit pixels on the CPU, so we call that. Pillow's
differs by up to 2 levels, which is enough to move the rows.
"""

from collections.abc import Sequence

import numpy as np
import torch
from PIL.Image import Resampling
from torch.nn import functional

from mmstitch.errors import SetupError
from mmstitch.media.video.frames import Frame
from mmstitch.types.layout import Size

_MODES = {
    Resampling.BILINEAR: "bilinear",
    Resampling.BICUBIC: "bicubic",
    Resampling.LANCZOS: "lanczos",
}
_FIRST_TORCH_WITH_LANCZOS = "2.12"


def check_resample(resample: Resampling) -> None:
    """Raises SetupError unless `resize_frame` has this filter."""
    if resample not in _MODES:
        raise SetupError(f"the video preprocessor's resample, {resample.name}, is not supported")
    if resample is Resampling.LANCZOS and torch.__version__ < _FIRST_TORCH_WITH_LANCZOS:
        raise SetupError(
            f"this model resizes frames by Lanczos, which needs torch {_FIRST_TORCH_WITH_LANCZOS} "
            f"or later, and the encoder has {torch.__version__}"
        )


def resize_frame(frame: Frame, sizes: Sequence[Size], resample: Resampling) -> torch.Tensor:
    """A copy, resized to each of `sizes` in turn: (height, width, 3) in uint8."""
    # (1, 3, height, width), with the channels last in memory, for which torch has its fast kernel
    planes = torch.from_numpy(np.ascontiguousarray(frame))[None].permute(0, 3, 1, 2)
    for width, height in sizes:
        if planes.shape[2:] != (height, width):
            planes = functional.interpolate(
                planes, (height, width), mode=_MODES[resample], antialias=True
            )
    return planes[0].permute(1, 2, 0).clone(memory_format=torch.contiguous_format)
