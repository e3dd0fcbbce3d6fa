"""The one transformer block stack that every tower runs on.

Its input is packed: the tokens of all pieces end to end, with the length of each segment.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch.nn import functional

from mmstitch.errors import SetupError
from mmstitch_encoder.towers.attention import Segments
from mmstitch_encoder.towers.layers import Linear, Norm, NormKind, activation, take_linear
from mmstitch_encoder.towers.transfers import to_device
from mmstitch_encoder.weights import Weights

# Tensor cores need rows of a multiple of 16 bytes. Qwen2.5-VL's MLP, 3420 wide, misses that.
_MLP_ALIGNMENT = 8


@dataclass(frozen=True)
class BlockNames:
    """Where a checkpoint keeps a block's tensors. Several names are fused in the order given."""

    block: str  # with {} for the block's index
    attention_norm: str
    qkv: tuple[str, ...]
    attention_out: str
    mlp_norm: str
    mlp_in: tuple[str, ...]  # if gated: the gate, then the value
    mlp_out: str


@dataclass(frozen=True)
class BlockShape:
    width: int
    heads: int
    mlp_width: int
    activation: str
    norm: NormKind
    norm_eps: float
    gated: bool = False
    attention_bias: bool = True
    mlp_bias: bool = True


class Block:
    def __init__(self, weights: Weights, names: BlockNames, shape: BlockShape) -> None:
        width = shape.width
        if width % shape.heads:
            raise SetupError(f"the tower's width {width} does not divide into {shape.heads} heads")
        self._shape = shape
        self._activation = activation(shape.activation)
        self._attention_norm, self._mlp_norm = (
            Norm.load(weights, name, shape.norm, width, shape.norm_eps)
            for name in (names.attention_norm, names.mlp_norm)
        )
        bias = shape.attention_bias
        self._qkv = Linear.load(weights, *names.qkv, inputs=width, outputs=3 * width, bias=bias)
        self._out = Linear.load(
            weights, names.attention_out, inputs=width, outputs=width, bias=bias
        )
        self._up, self._down = _load_mlp(weights, names, shape)

    def __call__(
        self, x: torch.Tensor, segments: Segments, turn: "_Rotation | None"
    ) -> torch.Tensor:
        # (tokens, width) -> (tokens, 3, heads, head width)
        qkv = self._qkv(self._attention_norm(x)).unflatten(1, (3, self._shape.heads, -1))
        if turn is not None:
            turn.apply(qkv[:, :2])
        # Each sum lands in the new tensor, so a state that was tapped stays as it was.
        x = self._out(segments.attend(qkv)).add_(x)
        if self._shape.gated:
            gate, value = self._up(self._mlp_norm(x)).chunk(2, dim=1)
            hidden = self._activation.in_place(gate) * value
        else:
            hidden = self._up(self._mlp_norm(x), self._activation)
        return self._down(hidden).add_(x)


def _load_mlp(weights: Weights, names: BlockNames, shape: BlockShape) -> tuple[Linear, Linear]:
    """Its two layers, widened to the alignment by units whose weights are all zero."""
    halves = 2 if shape.gated else 1
    up, up_bias = take_linear(
        weights,
        *names.mlp_in,
        inputs=shape.width,
        outputs=halves * shape.mlp_width,
        bias=shape.mlp_bias,
    )
    down, down_bias = take_linear(
        weights, names.mlp_out, inputs=shape.mlp_width, outputs=shape.width, bias=shape.mlp_bias
    )
    extra = -shape.mlp_width % _MLP_ALIGNMENT
    up = torch.cat([functional.pad(half, (0, 0, 0, extra)) for half in up.chunk(halves)])
    if up_bias is not None:
        up_bias = torch.cat([functional.pad(half, (0, extra)) for half in up_bias.chunk(halves)])
    return Linear(up, up_bias), Linear(functional.pad(down, (0, extra)), down_bias)


class BlockStack:
    """State 0 is the input and state n the output of block n. `taps` names the states wanted.

    Blocks past the deepest tap are neither loaded nor run. In those of `windowed`, by index,
    attention stays inside a window.
    """

    def __init__(
        self,
        weights: Weights,
        names: BlockNames,
        shape: BlockShape,
        taps: Sequence[int],
        windowed: Collection[int] = (),
    ) -> None:
        self._taps, self._windowed = tuple(taps), windowed
        self._head_width = shape.width // shape.heads
        self._blocks = [
            Block(weights.under(names.block.format(index)), names, shape)
            for index in range(max(taps))
        ]

    def __call__(
        self,
        x: torch.Tensor,
        segments: Sequence[int],
        angles: torch.Tensor | None = None,
        windows: Sequence[int] = (),
    ) -> torch.Tensor:
        """(tokens, width) -> (tokens, taps * width), the states side by side as listed.

        `angles` is (tokens, head width / 2), for towers with rotary positions. `windows` are the
        lengths of a finer cut of the same tokens.
        """
        turn = None if angles is None else _Rotation(to_device(angles, x.device))
        wide = Segments(segments, x, self._head_width)
        narrow = Segments(windows, x, self._head_width) if windows else wide
        states = {0: x}
        for number, block in enumerate(self._blocks, start=1):
            x = block(x, narrow if number - 1 in self._windowed else wide, turn)
            if number in self._taps:
                states[number] = x
        tapped = [states[tap] for tap in self._taps]
        return tapped[0] if len(tapped) == 1 else torch.cat(tapped, dim=1)


class _Rotation:
    """Rotary positions: angle t turns the components t and t + half of each head, in float32."""

    def __init__(self, angles: torch.Tensor) -> None:
        # (tokens, half) -> (tokens, 1, 1, 1 or 2, half), to broadcast over q and k, and the heads
        angles = angles[:, None, None, None]
        self._cos = angles.cos()
        self._signed_sin = torch.cat([-angles.sin(), angles.sin()], dim=3)

    def apply(self, qk: torch.Tensor) -> None:
        """Turn (tokens, 2, heads, head width) in place, with three kernels."""
        halves = qk.unflatten(3, (2, -1))
        swapped = halves.flip(3)
        torch.addcmul(halves * self._cos, swapped, self._signed_sin, out=halves)
