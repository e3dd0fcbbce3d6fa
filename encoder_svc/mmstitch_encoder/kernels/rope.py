"""Rotary position embeddings in one pass over the queries and keys, in float32."""

import torch
import triton
import triton.language as tl


def rotate(qk: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    """Rotate (tokens, 2, heads, head width) in place, by (tokens, head width / 2) angles.

    Each token's queries and keys are contiguous, and so are `cos` and `sin`.
    """
    tokens, _, heads, head_width = qk.shape
    _rotate[(tokens,)](
        qk,
        cos,
        sin,
        token_stride=qk.stride(0),
        heads=2 * heads,
        half=head_width // 2,
        heads_block=triton.next_power_of_2(2 * heads),
        half_block=triton.next_power_of_2(head_width // 2),
    )


@triton.jit
def _rotate(
    qk: tl.tensor,
    all_cos: tl.tensor,
    all_sin: tl.tensor,
    token_stride: tl.constexpr,
    heads: tl.constexpr,
    half: tl.constexpr,
    heads_block: tl.constexpr,
    half_block: tl.constexpr,
) -> None:
    """One program rotates one token."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, heads_block)[:, None]
    angle = tl.arange(0, half_block)[None, :]
    cos = tl.load(all_cos + token * half + angle, angle < half)
    sin = tl.load(all_sin + token * half + angle, angle < half)

    first_halves = qk + token * token_stride + head * (2 * half) + angle
    exists = (head < heads) & (angle < half)
    first = tl.load(first_halves, exists)
    second = tl.load(first_halves + half, exists)
    tl.store(first_halves, first * cos - second * sin, exists)
    tl.store(first_halves + half, second * cos + first * sin, exists)
