"""Linear layers whose inputs and outputs are clipped to bounds that were learned with them."""

from itertools import groupby
from typing import NamedTuple

import torch

from mmstitch_encoder.towers.nn.linear import Linear

Bounds = tuple[float, float]  # the least value, and the greatest


class ClippedWeight(NamedTuple):
    """A layer without a bias, as it is stored. A side without bounds is not clipped."""

    weight: torch.Tensor  # (outputs, inputs)
    input_bounds: Bounds | None = None
    output_bounds: Bounds | None = None


class ClippedLinear:
    """Layers that read one input, with their outputs side by side.

    Neighbours that clip the input alike share one matrix product.
    """

    def __init__(self, *layers: ClippedWeight) -> None:
        self._products = [
            (bounds, Linear(torch.cat([layer.weight for layer in alike]), bias=None))
            for bounds, alike in groupby(layers, lambda layer: layer.input_bounds)
        ]
        self._widths = [len(layer.weight) for layer in layers]
        self._output_bounds = [layer.output_bounds for layer in layers]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """(tokens, inputs) -> (tokens, all the layers' outputs)"""
        parts = [linear(x.clamp(*bounds) if bounds else x) for bounds, linear in self._products]
        outputs = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        by_layer = torch.split(outputs, self._widths, dim=1)
        for own, bounds in zip(by_layer, self._output_bounds, strict=True):
            if bounds:
                own.clamp_(*bounds)
        return outputs
