"""From pieces' pixels to one vector a patch: normalisation and the patch projection."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from PIL import Image
from pydantic import BeforeValidator, PositiveFloat

from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch_encoder.towers.nn.linear import Linear
from mmstitch_encoder.towers.piece import Piece
from mmstitch_encoder.transfers import to_device
from mmstitch_encoder.weights import Weights


def _per_channel(value: Any) -> Any:
    return (value,) * 3 if isinstance(value, int | float) else value


Channels = Annotated[tuple[float, float, float], BeforeValidator(_per_channel)]


class PixelConfig(DigestedConfig):
    """The keys that transformers' image processors share. A family sets its own defaults."""

    facts = Facts(
        always=(
            "resample",
            "do_rescale",
            "rescale_factor",
            "do_normalize",
            "image_mean",
            "image_std",
        )
    )

    resample: Image.Resampling = Image.Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: Channels = (0.5, 0.5, 0.5)
    image_std: Channels = (0.5, 0.5, 0.5)


class ClipPixelConfig(PixelConfig):
    """For image processors whose default is CLIP's mean and standard deviation."""

    image_mean: Channels = (0.48145466, 0.4578275, 0.40821073)
    image_std: Channels = (0.26862954, 0.26130258, 0.27577711)


class PatchProjection:
    """A convolution whose stride is its size, which is one matrix product over the patches."""

    def __init__(
        self,
        kernel: torch.Tensor,
        bias: torch.Tensor | None,
        pixels: PixelConfig,
        rounded_to: torch.dtype = torch.float32,
    ) -> None:
        self._size = kernel.shape[-1]
        self._rounded_to = rounded_to
        # (width, 3, size, size) -> (width, size * size * 3), to meet channel-last pixels
        self._linear = Linear(kernel.permute(0, 2, 3, 1).flatten(1), bias)
        # Dividing by 255 rounds as the references do. Multiplying by its reciprocal does not.
        full_scale = 1 / pixels.rescale_factor if pixels.do_rescale else 1.0
        self._full_scale = torch.tensor(full_scale, device=kernel.device)
        mean = pixels.image_mean if pixels.do_normalize else (0.0, 0.0, 0.0)
        std = pixels.image_std if pixels.do_normalize else (1.0, 1.0, 1.0)
        # One value for each of a patch's samples: a CPU is slow to broadcast over only three.
        self._mean = torch.tensor(mean, device=kernel.device).repeat(self._size**2)
        self._std = torch.tensor(std, device=kernel.device).repeat(self._size**2)

    @classmethod
    def load(
        cls, weights: Weights, name: str, width: int, size: int, pixels: PixelConfig, *, bias: bool
    ) -> "PatchProjection":
        kernel = weights.take(f"{name}.weight", width, 3, size, size)
        return cls(kernel, weights.take(f"{name}.bias", width) if bias else None, pixels)

    def __call__(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """-> (patches of all pieces in reading order, width)"""
        patches = torch.cat([self._patches(piece) for piece in pieces]).float()
        patches.div_(self._full_scale).sub_(self._mean).div_(self._std)
        rounded = patches.to(self._rounded_to)
        return self._linear(rounded.to(self._linear.weight.dtype))

    def _patches(self, piece: Piece) -> torch.Tensor:
        """-> (patches, size * size * 3), not yet normalised"""
        size = self._size
        rows, columns = piece.grid
        # Pixels cross to the device as they are: a quarter of the bytes of their normalised form.
        pixels = to_device(piece.pixels, self._mean.device)[: rows * size, : columns * size]
        # (height, width, 3) -> (rows, columns, size, size, 3)
        patches = pixels.unflatten(0, (rows, size)).unflatten(2, (columns, size)).transpose(1, 2)
        return torch.reshape(patches, (rows * columns, -1))
