"""Linear layers, and the activations that follow them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import torch
from torch.nn import functional

from mmstitch.errors import SetupError
from mmstitch_encoder.towers.nn import onednn
from mmstitch_encoder.weights import Weights


class Activation(NamedTuple):
    """An activation function. It works in place, as its input is the widest tensor in a block."""

    in_place: Callable[[torch.Tensor], torch.Tensor]
    gelu: str | None = None  # a GELU's approximation, for a kernel that can fuse it


def _quick_gelu(x: torch.Tensor) -> torch.Tensor:
    return x.mul_((x * 1.702).sigmoid_())  # CLIP's constant


def _gelu(approximation: str) -> Activation:
    return Activation(partial(torch.ops.aten.gelu_, approximate=approximation), approximation)


_ACTIVATIONS = {
    "gelu": _gelu("none"),
    "gelu_pytorch_tanh": _gelu("tanh"),
    "gelu_new": _gelu("tanh"),
    "quick_gelu": Activation(_quick_gelu),
    "relu": Activation(torch.relu_),
    "silu": Activation(partial(functional.silu, inplace=True)),
}


def find_activation(name: str) -> Activation:
    """The activation that a config names. Raises SetupError for one that we do not have."""
    if name not in _ACTIVATIONS:
        raise SetupError(
            f"config.json: hidden_act, hidden_activation or projector_hidden_act: "
            f"unsupported activation {name!r}; "
            f"supported: {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def take_linear(
    weights: Weights, names: Sequence[str], *, inputs: int, outputs: int, bias: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A weight and a bias. Layers that read the same input are fused, with `outputs` in all."""
    each = outputs // len(names)
    weight = torch.cat([weights.take(f"{name}.weight", each, inputs) for name in names])
    if not bias:
        return weight, None
    return weight, torch.cat([weights.take(f"{name}.bias", each) for name in names])


class Linear:
    """A linear layer, on the fastest kernel that this device has."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        """`weight` is (outputs, inputs)."""
        self.weight = onednn.packed(weight) if onednn.can_project(weight) else weight
        self.bias = bias

    @classmethod
    def load(cls, weights: Weights, *names: str, inputs: int, outputs: int, bias: bool) -> Self:
        """Several names make one fused layer, with their outputs side by side."""
        return cls(*take_linear(weights, names, inputs=inputs, outputs=outputs, bias=bias))

    def __call__(self, x: torch.Tensor, activation: Activation | None = None) -> torch.Tensor:
        """(..., inputs) -> (..., outputs)"""
        if not self.weight.is_mkldnn:
            x = functional.linear(x, self.weight, self.bias)
        elif activation and activation.gelu:
            return onednn.project(x, self.weight, self.bias, activation.gelu)
        else:
            x = onednn.project(x, self.weight, self.bias)
        return activation.in_place(x) if activation else x
