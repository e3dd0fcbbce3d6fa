"""Attention for towers that normalise queries and keys (QK norm), or load their own projections."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

from mmstitch_encoder.towers.nn.attention import Segments
from mmstitch_encoder.towers.nn.rope import Rope

Layer = Callable[[torch.Tensor], torch.Tensor]  # (tokens, inputs) -> (tokens, outputs)


@dataclass(frozen=True)
class QkNorm:
    """RMS normalisation of queries and keys and, if `weight` has a third row, of values.

    With a `weight` of (2 or 3, 1, head width), each head is normalised alone. With one of
    (2 or 3, heads, head width), all of a token's heads are normalised together.
    """

    weight: torch.Tensor
    eps: float

    def apply(self, qkv: torch.Tensor) -> None:
        """Normalise (tokens, 3, heads, head width) in place."""
        count, heads, head_width = self.weight.shape
        span = (head_width,) if heads == 1 else (heads, head_width)
        parts = qkv[:, :count]
        torch.mul(functional.rms_norm(parts, span, eps=self.eps), self.weight, out=parts)


@dataclass(frozen=True, kw_only=True)
class NormedAttention:
    """Multi-head self-attention from layers that are already loaded. The norm precedes RoPE."""

    qkv: Layer  # gives the queries, the keys and the values side by side
    out: Layer
    heads: int
    norm: QkNorm | None

    def __call__(self, x: torch.Tensor, segments: Segments, rope: Rope | None) -> torch.Tensor:
        """(tokens, width) -> (tokens, width)"""
        qkv = self.qkv(x).unflatten(1, (3, self.heads, -1))  # (tokens, 3, heads, head width)
        if self.norm:
            self.norm.apply(qkv)
        if rope:
            rope.apply(qkv[:, :2])
        return self.out(segments.attend(qkv))
