"""Normalisation layers."""

from dataclasses import dataclass
from typing import Self

import torch
from torch.nn import functional

from mmstitch_encoder.weights import Weights


@dataclass(frozen=True)
class LayerNorm:
    """Layer normalisation over the last dimension."""

    weight: torch.Tensor
    bias: torch.Tensor
    eps: float

    @classmethod
    def load(cls, weights: Weights, name: str, width: int, eps: float) -> Self:
        bias = weights.take(f"{name}.bias", width)
        weight = weights.take(f"{name}.weight", width)
        return cls(weight, bias, eps)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class RmsNorm:
    """Root-mean-square normalisation over the last dimension."""

    weight: torch.Tensor
    eps: float

    @classmethod
    def load(cls, weights: Weights, name: str, width: int, eps: float) -> Self:
        return cls(weights.take(f"{name}.weight", width), eps)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)


Norm = LayerNorm | RmsNorm
