"""Linear layers, norms and activations, as plain tensors: nothing here is ever trained."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch.nn import functional

from mmstitch.errors import SetupError
from mmstitch_encoder.towers import onednn
from mmstitch_encoder.weights import Weights

NormKind = Literal["layer", "rms"]


def _quick_gelu(x: torch.Tensor) -> torch.Tensor:
    return x.mul_((x * 1.702).sigmoid_())  # CLIP's constant


class Activation(NamedTuple):
    in_place: Callable[[torch.Tensor], torch.Tensor]  # its input is the widest tensor in a block
    gelu: str | None = None  # a GELU's approximation, for a kernel that can apply it by itself


def _gelu(approximation: str) -> Activation:
    return Activation(partial(torch.ops.aten.gelu_, approximate=approximation), approximation)


# By their names in configs.
_ACTIVATIONS = {
    "gelu": _gelu("none"),
    "gelu_pytorch_tanh": _gelu("tanh"),
    "gelu_new": _gelu("tanh"),
    "quick_gelu": Activation(_quick_gelu),
    "relu": Activation(torch.relu_),
    "silu": Activation(partial(functional.silu, inplace=True)),
}


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise SetupError(f"unsupported activation {name!r}; supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def take_linear(
    weights: Weights, *names: str, inputs: int, outputs: int, bias: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A weight and a bias. Layers that read the same input are fused, with `outputs` in all."""
    each = outputs // len(names)
    weight = torch.cat([weights.take(f"{name}.weight", each, inputs) for name in names])
    if not bias:
        return weight, None
    return weight, torch.cat([weights.take(f"{name}.bias", each) for name in names])


class Linear:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        """`weight` is (outputs, inputs)."""
        self.weight = onednn.packed(weight) if onednn.can_project(weight) else weight
        self.bias = bias

    @classmethod
    def load(cls, weights: Weights, *names: str, inputs: int, outputs: int, bias: bool) -> "Linear":
        return cls(*take_linear(weights, *names, inputs=inputs, outputs=outputs, bias=bias))

    def __call__(self, x: torch.Tensor, then: Activation | None = None) -> torch.Tensor:
        if not self.weight.is_mkldnn:
            x = functional.linear(x, self.weight, self.bias)
        elif then and then.gelu:
            return onednn.project(x, self.weight, self.bias, then.gelu)
        else:
            x = onednn.project(x, self.weight, self.bias)
        return then.in_place(x) if then else x


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor
    bias: torch.Tensor | None  # RMSNorm has none
    eps: float

    @classmethod
    def load(cls, weights: Weights, name: str, kind: NormKind, width: int, eps: float) -> "Norm":
        bias = weights.take(f"{name}.bias", width) if kind == "layer" else None
        return cls(weights.take(f"{name}.weight", width), bias, eps)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self.bias is None:
            return functional.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class Projector:
    """Two linear layers with an activation between them, into the language model's width."""

    first: Linear
    activation: Activation
    second: Linear

    @classmethod
    def load(
        cls,
        weights: Weights,
        names: tuple[str, str],
        inputs: int,
        width: int,
        activation_name: str,
        *,
        bias: bool,
        hidden: int | None = None,
    ) -> "Projector":
        hidden = hidden or width
        return cls(
            Linear.load(weights, names[0], inputs=inputs, outputs=hidden, bias=bias),
            activation(activation_name),
            Linear.load(weights, names[1], inputs=hidden, outputs=width, bias=bias),
        )

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x, self.activation))
