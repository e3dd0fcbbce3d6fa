"""How much arithmetic a tower does, and how fast the device can do it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.nn import functional

from mmstitch_encoder.towers.nn.attention import Segments
from mmstitch_encoder.towers.nn.linear import Activation, Linear


@contextmanager
def counting_operations() -> Iterator[list[int]]:
    """The list gains the floating-point operations of each matrix product, attention's too."""
    counts: list[int] = []
    project, attend = Linear.__call__, Segments.attend

    def counted_projection(self: Linear, x: torch.Tensor, *then: Activation) -> torch.Tensor:
        counts.append(2 * x.numel() * len(self.weight))
        return project(self, x, *then)

    def counted_attention(self: Segments, qkv: torch.Tensor) -> torch.Tensor:
        counts.append(4 * sum(length**2 for length in self.lengths) * qkv[0, 0].numel())
        return attend(self, qkv)

    with (
        patch.object(Linear, "__call__", counted_projection),
        patch.object(Segments, "attend", counted_attention),
    ):
        yield counts


def matrix_rate(device: str, dtype: str, rounds: int = 9) -> float:
    """Operations a second in a large square product: the median, by the better of two kernels."""
    side, repeats = (8192, 20) if device == "cuda" else (2048, 1)
    a, b = torch.randn(2, side, side, device=device).to(getattr(torch, dtype))
    ours = Linear(b, None)

    def seconds(product: Callable[[], torch.Tensor]) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            result = product()
        result[0, 0].item()  # waits for the device
        return time.perf_counter() - start

    with torch.inference_mode():
        kernels = (lambda: functional.linear(a, b), lambda: ours(a))
        best = min(sorted(seconds(k) for _ in range(rounds))[rounds // 2] for k in kernels)
    return 2 * side**3 * repeats / best
