"""FlashAttention's algorithm over packed segments, for Hopper GPUs.

torch's FlashAttention 2 does not use Hopper's matrix instructions, and pads a head of 72 or 80 to
96. cuDNN uses them, but plans anew for each shape, and nearly every image has a new one.

A block's sides must be powers of two. So a head is taken in two parts: its first 64 components,
and the rest, padded to 16.
"""

import math

import torch
import triton
import triton.language as tl

_FIRST = tl.constexpr(64)
_REST = tl.constexpr(16)
CONFIG = (128, 64, 4, 3)


def attend(qkv: torch.Tensor, bounds: torch.Tensor, longest: int) -> torch.Tensor:
    """A contiguous (tokens, 3, heads, head width) -> (tokens, width). Heads are 64 to 80 wide.

    Segment i is the tokens from bounds[i] up to bounds[i + 1].
    """
    tokens, _, heads, head_width = qkv.shape
    out = qkv.new_empty(tokens, heads * head_width)
    query_block, key_block, warps, stages = CONFIG
    grid = (triton.cdiv(longest, query_block), heads, len(bounds) - 1)
    _attend[grid](
        qkv,
        out,
        bounds,
        scale=head_width**-0.5 * math.log2(math.e),  # for exp2, which is the faster
        width=heads * head_width,
        head_width=head_width,
        query_block=query_block,
        key_block=key_block,
        num_warps=warps,
        num_stages=stages,
    )
    return out


@triton.jit
def _attend(
    qkv: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    scale: tl.constexpr,
    width: tl.constexpr,
    head_width: tl.constexpr,
    query_block: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """One program takes one block of queries, of one head, through all the keys of its segment."""
    segment = tl.program_id(2)
    start = tl.load(bounds + segment)
    length = tl.load(bounds + segment + 1) - start
    first_query = tl.program_id(0) * query_block
    if first_query >= length:
        return
    head_offset = tl.program_id(1) * head_width
    head = qkv + start.to(tl.int64) * (3 * width) + head_offset
    queries = first_query + tl.arange(0, query_block)
    q = _load(head, tl.minimum(queries, length - 1), width, head_width)

    # The online softmax: each query's highest score so far, and its sums of weights and of values.
    state = (
        tl.full((query_block,), float("-inf"), tl.float32),
        tl.zeros((query_block,), tl.float32),
        tl.zeros((query_block, _FIRST), tl.float32),
        tl.zeros((query_block, _REST), tl.float32),
    )
    in_whole_blocks = length // key_block * key_block
    for first_key in range(0, in_whole_blocks, key_block):
        keys = first_key + tl.arange(0, key_block)
        state = _add_keys(state, q, head, keys, None, scale, width, head_width)
    if in_whole_blocks < length:
        keys = in_whole_blocks + tl.arange(0, key_block)
        exists = keys < length
        keys = tl.minimum(keys, length - 1)
        state = _add_keys(state, q, head, keys, exists, scale, width, head_width)

    _, total, first, rest = state
    rows = out + (start + queries).to(tl.int64)[:, None] * width + head_offset
    is_query = queries[:, None] < length
    tl.store(rows + tl.arange(0, _FIRST)[None, :], first / total[:, None], is_query)
    if head_width > _FIRST:
        components = _FIRST + tl.arange(0, _REST)[None, :]
        tl.store(rows + components, rest / total[:, None], is_query & (components < head_width))


@triton.jit
def _add_keys(
    state: tl.tuple,
    q: tl.tuple,
    head: tl.tensor,
    keys: tl.tensor,
    exists: tl.tensor,
    scale: tl.constexpr,
    width: tl.constexpr,
    head_width: tl.constexpr,
) -> tl.tuple:
    """The softmax's state after one more block of keys. `exists` is None for a whole block."""
    old_highest, total, first, rest = state
    k = _load(head + width, keys, width, head_width)
    scores = tl.dot(q[0], k[0].T)
    if head_width > _FIRST:
        scores = tl.dot(q[1], k[1].T, scores)
    if exists is not None:
        scores = tl.where(exists[None, :], scores, float("-inf"))

    highest = tl.maximum(old_highest, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - highest[:, None])
    decay = tl.exp2(old_highest - highest)
    total = total * decay + tl.sum(weights, 1)

    v = _load(head + 2 * width, keys, width, head_width)
    weights = weights.to(v[0].dtype)
    first = tl.dot(weights, v[0], first * decay[:, None])
    if head_width > _FIRST:
        rest = tl.dot(weights, v[1], rest * decay[:, None])
    return highest, total, first, rest


@triton.jit
def _load(
    head: tl.tensor, tokens: tl.tensor, width: tl.constexpr, head_width: tl.constexpr
) -> tl.tuple:
    """A head's two parts: (tokens, 64) and (tokens, 16). The compiler drops one that is unused."""
    rows = head + tokens[:, None] * (3 * width)
    components = _FIRST + tl.arange(0, _REST)[None, :]
    first = tl.load(rows + tl.arange(0, _FIRST)[None, :])
    rest = tl.load(rows + components, components < head_width, other=0.0)
    return first, rest
