"""The transformer block, and the stack of blocks that every tower runs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from mmstitch_encoder.towers.nn.attention import Segments
from mmstitch_encoder.towers.nn.norms import Norm
from mmstitch_encoder.towers.nn.rope import Rope
from mmstitch_encoder.transfers import to_device

Attention = Callable[[torch.Tensor, Segments, Rope | None], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class PackedBatch:
    """Where a batch's tokens belong, which is the same for every block."""

    pieces: Segments
    windows: Segments  # a finer cut of the same tokens, or else the pieces again
    rope: Rope | None


class Block:
    """A pre-norm transformer block. Each backbone has a subclass that loads its own four parts."""

    def __init__(
        self,
        *,
        attention_norm: Norm,
        mlp_norm: Norm,
        attention: Attention,
        mlp: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self._attention_norm = attention_norm
        self._mlp_norm = mlp_norm
        self._attention = attention
        self._mlp = mlp

    def segments(self, batch: PackedBatch) -> Segments:
        """The runs of tokens that attend to each other."""
        return batch.pieces

    def __call__(self, x: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        """(tokens, width) -> (tokens, width). It leaves `x` as it is: that may be a feature."""
        x = self.attend(x, batch).add_(x)
        return self.feed_forward(x).add_(x)

    def attend(self, x: torch.Tensor, batch: PackedBatch) -> torch.Tensor:
        """What attention adds to `x`, as a new tensor."""
        return self._attention(self._attention_norm(x), self.segments(batch), batch.rope)

    def feed_forward(self, x: torch.Tensor) -> torch.Tensor:
        """What the MLP adds to `x`, as a new tensor."""
        return self._mlp(self._mlp_norm(x))


class BlockStack:
    """Blocks in a row, which give the hidden states of some feature layers.

    Layer 0 is the input, and layer n the output of the nth block. Blocks past the deepest feature
    layer are neither loaded nor run.
    """

    def __init__(
        self, load_block: Callable[[int], Block], feature_layers: Sequence[int], head_width: int
    ) -> None:
        """`load_block` takes a block's index, from 0."""
        self._feature_layers = tuple(feature_layers)
        self._head_width = head_width
        self._blocks = [load_block(index) for index in range(max(feature_layers))]

    def __call__(
        self,
        x: torch.Tensor,
        lengths: Sequence[int],
        angles: torch.Tensor | None = None,
        window_lengths: Sequence[int] = (),
    ) -> torch.Tensor:
        """(tokens, width) -> (tokens, feature layers * width), the layers side by side as listed.

        `lengths` are the pieces' token counts. `angles` is (tokens, head width / 2), for RoPE.
        """
        pieces = Segments(lengths, x, self._head_width)
        batch = PackedBatch(
            pieces=pieces,
            windows=Segments(window_lengths, x, self._head_width) if window_lengths else pieces,
            rope=None if angles is None else Rope(to_device(angles, x.device)),
        )
        states = {0: x}
        for layer, block in enumerate(self._blocks, start=1):
            x = block(x, batch)
            if layer in self._feature_layers:
                states[layer] = x
        features = [states[layer] for layer in self._feature_layers]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)
