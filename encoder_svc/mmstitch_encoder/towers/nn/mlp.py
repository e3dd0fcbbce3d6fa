"""Feed-forward layers, for transformer blocks and for projectors."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from mmstitch_encoder.towers.nn.linear import Linear, find_activation, take_linear
from mmstitch_encoder.weights import Weights

# Tensor cores need rows of a multiple of 16 bytes. Qwen2.5-VL's MLP, 3420 wide, misses that.
_ALIGNMENT = 8


class Mlp:
    """Two linear layers with an activation between them. `up` and `down` are their names."""

    def __init__(
        self,
        weights: Weights,
        *,
        up: str,
        down: str,
        inputs: int,
        hidden: int,
        outputs: int,
        activation: str,
        bias: bool,
    ) -> None:
        self._activation = find_activation(activation)
        self._up = _load_up(weights, [up], inputs=inputs, hidden=hidden, parts=1, bias=bias)
        self._down = _load_down(weights, down, hidden=hidden, outputs=outputs, bias=bias)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """(..., inputs) -> (..., outputs)"""
        return self._down(self._up(x, self._activation))


class GatedMlp:
    """A gated linear unit, such as SwiGLU: down(activation(gate(x)) * up(x)).

    `gate_up` names the gate and then the up projection, or one layer that holds both.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        gate_up: Sequence[str],
        down: str,
        width: int,
        hidden: int,
        activation: str,
        bias: bool,
    ) -> None:
        self._activation = find_activation(activation)
        self._gate_up = _load_up(weights, gate_up, inputs=width, hidden=hidden, parts=2, bias=bias)
        self._down = _load_down(weights, down, hidden=hidden, outputs=width, bias=bias)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        """(tokens, width) -> (tokens, width)"""
        gate, up = self._gate_up(x).chunk(2, dim=1)
        return self._down(self._activation.in_place(gate) * up)


def _load_up(
    weights: Weights, names: Sequence[str], *, inputs: int, hidden: int, parts: int, bias: bool
) -> Linear:
    """A layer into `parts` vectors of `hidden` units. Each is padded with units that give zero."""
    weight, biases = take_linear(weights, names, inputs=inputs, outputs=parts * hidden, bias=bias)
    padding = -hidden % _ALIGNMENT
    weight = torch.cat([functional.pad(part, (0, 0, 0, padding)) for part in weight.chunk(parts)])
    if biases is not None:
        biases = torch.cat([functional.pad(part, (0, padding)) for part in biases.chunk(parts)])
    return Linear(weight, biases)


def _load_down(weights: Weights, name: str, *, hidden: int, outputs: int, bias: bool) -> Linear:
    """A layer out of `hidden` units and their padding."""
    weight, biases = take_linear(weights, [name], inputs=hidden, outputs=outputs, bias=bias)
    padding = -hidden % _ALIGNMENT
    return Linear(functional.pad(weight, (0, padding)), biases)
