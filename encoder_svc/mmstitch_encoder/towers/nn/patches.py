"""From pieces' pixels to one vector a patch: normalisation and the patch projection."""

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any

import torch
from PIL import Image
from pydantic import BeforeValidator, PositiveFloat

from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch_encoder.towers.nn.linear import Linear
from mmstitch_encoder.towers.piece import Normalization, Piece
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

    @property
    def normalization(self) -> Normalization:
        return Normalization(
            # Dividing by 255 rounds as the references do. Multiplying by its reciprocal does not.
            full_scale=1 / self.rescale_factor if self.do_rescale else 1.0,
            mean=self.image_mean if self.do_normalize else (0.0, 0.0, 0.0),
            std=self.image_std if self.do_normalize else (1.0, 1.0, 1.0),
        )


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
        # (width, channels, size, size) -> (width, size * size * channels), to meet channel-last
        self._linear = Linear(kernel.permute(0, 2, 3, 1).flatten(1), bias)
        self._device = kernel.device
        self._pixels_per_patch = kernel[0].numel() // 3
        self._for_images = self._on_device(pixels.normalization)

    @classmethod
    def load(
        cls, weights: Weights, name: str, width: int, size: int, pixels: PixelConfig, *, bias: bool
    ) -> "PatchProjection":
        kernel = weights.take(f"{name}.weight", width, 3, size, size)
        return cls(kernel, weights.take(f"{name}.bias", width) if bias else None, pixels)

    def __call__(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """-> (patches of all pieces in reading order, width)"""
        patches = torch.cat([self._patches(piece) for piece in pieces]).float()
        start = 0
        for normalization, alike in groupby(pieces, lambda piece: piece.normalization):
            scale, mean, std = self._on_device(normalization) if normalization else self._for_images
            end = start + sum(piece.patches for piece in alike)
            patches[start:end].div_(scale).sub_(mean).div_(std)
            start = end
        rounded = patches.to(self._rounded_to)
        return self._linear(rounded.to(self._linear.weight.dtype))

    def _on_device(self, normalization: Normalization) -> tuple[torch.Tensor, ...]:
        # One value for each of a patch's samples: a CPU is slow to broadcast over only three.
        mean = torch.tensor(normalization.mean).repeat(self._pixels_per_patch)
        std = torch.tensor(normalization.std).repeat(self._pixels_per_patch)
        scale = torch.tensor(normalization.full_scale)
        return tuple(values.to(self._device) for values in (scale, mean, std))

    def _patches(self, piece: Piece) -> torch.Tensor:
        """-> (patches, size * size * channels), not yet normalised"""
        size = self._size
        rows, columns = piece.grid
        # Pixels cross to the device as they are: a quarter of the bytes of their normalised form.
        pixels = to_device(piece.pixels, self._device)[: rows * size, : columns * size]
        # (height, width, channels) -> (rows, columns, size, size, channels)
        patches = pixels.unflatten(0, (rows, size)).unflatten(2, (columns, size)).transpose(1, 2)
        return torch.reshape(patches, (rows * columns, -1))
