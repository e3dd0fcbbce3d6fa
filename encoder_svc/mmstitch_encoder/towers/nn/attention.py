"""Attention over packed tokens. It stays inside a segment, and needs neither padding nor a mask."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, groupby

import torch
from torch.nn import functional

from mmstitch.errors import SetupError
from mmstitch_encoder.towers.nn import onednn
from mmstitch_encoder.towers.nn.linear import Linear
from mmstitch_encoder.towers.nn.rope import Rope
from mmstitch_encoder.transfers import to_device
from mmstitch_encoder.weights import Weights

_FLASH_DTYPES = (torch.bfloat16, torch.float16)


class Segments:
    """A batch's runs of tokens that attend to each other, ready for the device's best kernel."""

    def __init__(self, lengths: Sequence[int], like: torch.Tensor, head_width: int) -> None:
        self._groups = [(length, len(list(same))) for length, same in groupby(lengths)]
        self.lengths = lengths
        self._longest = max(lengths)
        self._bounds: torch.Tensor | None = None
        # Even for one segment: the fused kernel may be cuDNN's, which plans anew for each shape.
        if has_variable_length_kernel(like, head_width):
            bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
            self._bounds = to_device(bounds, like.device)

    def attend(self, qkv: torch.Tensor) -> torch.Tensor:
        """(tokens, 3, heads, head width) -> (tokens, width)"""
        if self._bounds is None:
            return self._attend_by_group(qkv)
        from torch.nn.attention.varlen import varlen_attn

        q, k, v = qkv.unbind(1)
        bounds = self._bounds
        longest = self._longest
        # From torch 2.14 on this call may go to cuDNN, which plans for about 50 ms for each new
        # shape, and nearly every batch has a new one. cuDNN takes no window, so naming one selects
        # FlashAttention, for which a window as long as the longest segment is no window at all.
        window = (longest, longest)
        attended = varlen_attn(q, k, v, bounds, bounds, longest, longest, window_size=window)
        assert isinstance(attended, torch.Tensor)
        return attended.flatten(1)

    def _attend_by_group(self, qkv: torch.Tensor) -> torch.Tensor:
        """Neighbouring segments of one length, such as tiles, share a call of the fused kernel."""
        outputs = []
        by_group = torch.split(qkv, [length * count for length, count in self._groups])
        for (length, count), tokens in zip(self._groups, by_group, strict=True):
            if onednn.should_attend(tokens, length):
                outputs += [onednn.attend(one).flatten(1) for one in torch.split(tokens, length)]
                continue
            # -> 3 x (segments, heads, length, head width)
            q, k, v = tokens.unflatten(0, (count, length)).permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(q, k, v)
            outputs.append(attended.transpose(1, 2).reshape(len(tokens), -1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class SelfAttention:
    """Multi-head self-attention. `qkv` names three layers, or one that holds all three."""

    def __init__(
        self, weights: Weights, *, qkv: Sequence[str], out: str, width: int, heads: int, bias: bool
    ) -> None:
        if width % heads:
            raise SetupError(
                f"config.json: vision_config: the width {width} does not divide into {heads} heads "
                "(num_attention_heads or num_heads)"
            )
        self._heads = heads
        self._qkv = Linear.load(weights, *qkv, inputs=width, outputs=3 * width, bias=bias)
        self._out = Linear.load(weights, out, inputs=width, outputs=width, bias=bias)

    def __call__(self, x: torch.Tensor, segments: Segments, rope: Rope | None) -> torch.Tensor:
        """(tokens, width) -> (tokens, width)"""
        qkv = self._qkv(x).unflatten(1, (3, self._heads, -1))  # (tokens, 3, heads, head width)
        if rope:
            rope.apply(qkv[:, :2])
        return self._out(segments.attend(qkv))


def has_variable_length_kernel(like: torch.Tensor, head_width: int) -> bool:
    """Whether FlashAttention can run on tensors like this one."""
    fits = like.dtype in _FLASH_DTYPES and head_width % 8 == 0 and head_width <= 256
    return fits and like.is_cuda and _has_flash_attention(like.device)


@cache
def _has_flash_attention(device: torch.device) -> bool:
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)
