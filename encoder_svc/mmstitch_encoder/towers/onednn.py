"""Matrix products through oneDNN, on x86 processors.

torch's own float32 products go to MKL, which leaves AVX-512 unused on AMD's processors and can
take twice as long there. oneDNN also applies a GELU while the product is still in registers.
"""

import torch

_CPU = torch.cpu.get_capabilities()
_DTYPES = {torch.float32, *([torch.bfloat16] if _CPU.get("avx512_bf16") else [])}
_IS_THERE = _CPU["architecture"] == "x86_64" and torch.backends.mkldnn.is_available()
_OUTRUNS_MKL = "AMD" in _CPU["cpu_name"] and bool(_CPU.get("avx512_f"))

_USUAL_ROWS = 1024
_SHORTEST_SEGMENT = 1024  # below it, the calls cost more than they save
_NARROWEST_HEAD = 64  # below it, the softmax takes the time, and torch's kernel fuses that
_SCORES = 2**21  # at a time, so that they stay in the cache


def can_project(x: torch.Tensor) -> bool:
    return _IS_THERE and x.is_cpu and x.dtype in _DTYPES


def packed(weight: torch.Tensor) -> torch.Tensor:
    """In the kernel's own layout, which it would otherwise make anew for each product."""
    result: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
    return result


def project(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, gelu: str | None = None
) -> torch.Tensor:
    """`gelu` is its approximation: "none" or "tanh"."""
    then = ("gelu" if gelu else "none", list[float](), gelu or "")
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, *then)
    return result


def should_attend(qkv: torch.Tensor, length: int) -> bool:
    """Only in float32: torch's fused kernel keeps a half-precision tower's scores in float32."""
    fits = qkv.dtype is torch.float32 and length >= _SHORTEST_SEGMENT
    fits &= qkv.shape[-1] >= _NARROWEST_HEAD
    return fits and _OUTRUNS_MKL and can_project(qkv)


def attend(qkv: torch.Tensor) -> torch.Tensor:
    """One segment: (tokens, 3, heads, head width) -> (tokens, heads, head width)"""
    q, k, v = qkv.permute(1, 2, 0, 3).clone(memory_format=torch.contiguous_format)
    q *= q.shape[2] ** -0.5
    attended, step = torch.empty_like(qkv[:, 0]), max(128, _SCORES // len(qkv))
    for head in range(len(q)):
        for start in range(0, len(qkv), step):
            scores = project(q[head, start : start + step], k[head])
            torch.softmax(scores, dim=1, out=scores)
            attended[start : start + step, head] = project(scores, v[head].T)
    return attended
