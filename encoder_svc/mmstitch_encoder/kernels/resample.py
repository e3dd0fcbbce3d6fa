"""One pass of Pillow's resize in one launch, with its integer arithmetic."""

import torch
import triton
import triton.language as tl

_BLOCK = 256  # output pixels of one line, for each program


def resample(
    pixels: torch.Tensor, axis: int, sources: torch.Tensor, weights: torch.Tensor, weight_bits: int
) -> torch.Tensor:
    """Resample one axis of contiguous (height, width, 4) uint8 pixels.

    `sources` and `weights` are (taps, new length) in int32. The weights are fixed-point numbers.
    """
    taps, length = sources.shape
    old_height, old_width, _ = pixels.shape
    height, width = (length, old_width) if axis == 0 else (old_height, length)
    out = pixels.new_empty(height, width, 4)
    _resample[height, triton.cdiv(width, _BLOCK)](
        pixels.view(torch.int32),
        out.view(torch.int32),
        sources,
        weights,
        taps,
        length,
        old_width,
        width,
        is_vertical=axis == 0,
        weight_bits=weight_bits,
        block=_BLOCK,
    )
    return out


@triton.jit(do_not_specialize=["taps", "length", "old_width", "width"])
def _resample(
    pixels: tl.tensor,
    out: tl.tensor,
    sources: tl.tensor,
    weights: tl.tensor,
    taps: int,
    length: int,
    old_width: int,
    width: int,
    is_vertical: tl.constexpr,
    weight_bits: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """A pixel is one int32, with red in its lowest byte."""
    y = tl.program_id(0)
    x = tl.program_id(1) * block + tl.arange(0, block)
    x = tl.minimum(x, width - 1)  # past the line's end, its last pixel is computed again
    position = y if is_vertical else x
    red = tl.full((block,), 1 << (weight_bits - 1), tl.int32)  # a half, for rounding
    green = red
    blue = red
    for tap in range(taps):
        source = tl.load(sources + tap * length + position)
        weight = tl.load(weights + tap * length + position)
        place = source * old_width + x if is_vertical else y * old_width + source
        pixel = tl.load(pixels + place)
        red += weight * (pixel & 255)
        green += weight * (pixel >> 8 & 255)
        blue += weight * (pixel >> 16 & 255)
    red = _to_byte(red, weight_bits)
    green = _to_byte(green, weight_bits)
    blue = _to_byte(blue, weight_bits)
    tl.store(out + y * width + x, red | green << 8 | blue << 16)


@triton.jit
def _to_byte(total: tl.tensor, weight_bits: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(total >> weight_bits, 0), 255)
