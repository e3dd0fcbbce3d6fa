"""Activations that take torch several passes over an MLP's hidden units, each in one pass."""

import torch
import triton
import triton.language as tl

_BLOCK = 1024  # hidden units for each program


def quick_gelu(x: torch.Tensor) -> torch.Tensor:
    """x * sigmoid(1.702 x), in place. `x` is contiguous."""
    hidden = x.shape[-1]
    grid = (x.numel() // hidden, triton.cdiv(hidden, _BLOCK))
    _quick_gelu[grid](x, hidden, _BLOCK)
    return x


def swiglu(gate_up: torch.Tensor) -> torch.Tensor:
    """silu(gate) * up: a contiguous (tokens, 2 * hidden) -> (tokens, hidden)"""
    tokens = len(gate_up)
    hidden = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, hidden)
    _swiglu[tokens, triton.cdiv(hidden, _BLOCK)](gate_up, out, hidden, _BLOCK)
    return out


@triton.jit
def _quick_gelu(x: tl.tensor, hidden: tl.constexpr, block: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    units = tl.program_id(1) * block + tl.arange(0, block)
    places = x + token * hidden + units
    values = tl.load(places, units < hidden).to(tl.float32)
    tl.store(places, values * tl.sigmoid(1.702 * values), units < hidden)


@triton.jit
def _swiglu(gate_up: tl.tensor, out: tl.tensor, hidden: tl.constexpr, block: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    units = tl.program_id(1) * block + tl.arange(0, block)
    gates = gate_up + token * 2 * hidden + units
    gate = tl.load(gates, units < hidden).to(tl.float32)
    up = tl.load(gates + hidden, units < hidden).to(tl.float32)
    tl.store(out + token * hidden + units, gate * tl.sigmoid(gate) * up, units < hidden)
