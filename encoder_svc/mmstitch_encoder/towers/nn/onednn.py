"""Matrix products through oneDNN, on x86 processors.

torch's own float32 products go to MKL, which leaves AVX-512 unused on AMD's processors and can
take twice as long there. oneDNN also applies a GELU while the product is still in registers.

torch offers these kernels only as private operators, which any release may change. So they are
tried once, and a torch on which they fail uses its ordinary ones.
"""

import logging
from functools import cache

import torch
from torch.nn import functional

logger = logging.getLogger(__name__)

_CPU = torch.cpu.get_capabilities()
_DTYPES = {torch.float32, *([torch.bfloat16] if _CPU.get("avx512_bf16") else [])}
_OUTRUNS_MKL = "AMD" in _CPU["cpu_name"] and bool(_CPU.get("avx512_f"))

_USUAL_ROWS = 1024
_SHORTEST_SEGMENT = 1024  # below it, the calls cost more than they save
_NARROWEST_HEAD = 64  # below it, the softmax takes the time, and torch's kernel fuses that
_SCORES = 2**21  # at a time, so that they stay in the cache


def can_project(x: torch.Tensor) -> bool:
    """Whether `project` takes tensors like this one."""
    return x.is_cpu and x.dtype in _DTYPES and has_kernels()


@cache
def has_kernels() -> bool:
    """Whether this torch has the private operators, and they compute what we expect."""
    if _CPU["architecture"] != "x86_64" or not torch.backends.mkldnn.is_available():
        return False
    x = torch.linspace(-1, 1, 12).view(3, 4)
    weight = torch.linspace(-2, 1, 20).view(5, 4)
    bias = torch.linspace(0, 1, 5)
    expected = functional.gelu(functional.linear(x, weight, bias), approximate="tanh")
    try:
        torch.testing.assert_close(project(x, packed(weight), bias, "tanh"), expected)
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        logger.warning("not using oneDNN's kernels, so the tower may be slower: %s", error)
        return False
    return True


def packed(weight: torch.Tensor) -> torch.Tensor:
    """A weight in the kernel's own layout, which it would otherwise make for each product."""
    result: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
    return result


def project(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, gelu: str | None = None
) -> torch.Tensor:
    """x @ weight.T + bias. With `gelu`, a GELU follows, of that approximation: "none" or "tanh"."""
    fused_op = "gelu" if gelu else "none"
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(
        x, weight, bias, fused_op, [], gelu or ""
    )
    return result


def should_attend(qkv: torch.Tensor, length: int) -> bool:
    """Whether `attend` is faster than torch's fused kernel, for segments of this length.

    Never in half precision, where that kernel keeps the scores in float32 and this one would not.
    """
    fits = qkv.dtype is torch.float32 and length >= _SHORTEST_SEGMENT
    fits &= qkv.shape[-1] >= _NARROWEST_HEAD
    return fits and _OUTRUNS_MKL and can_project(qkv)


def attend(qkv: torch.Tensor) -> torch.Tensor:
    """One segment: (tokens, 3, heads, head width) -> (tokens, heads, head width)"""
    q, k, v = qkv.permute(1, 2, 0, 3).clone(memory_format=torch.contiguous_format)
    q *= q.shape[2] ** -0.5
    attended = torch.empty_like(qkv[:, 0])
    step = max(128, _SCORES // len(qkv))  # queries at a time
    for head in range(len(q)):
        for start in range(0, len(qkv), step):
            scores = project(q[head, start : start + step], k[head])
            torch.softmax(scores, dim=1, out=scores)
            attended[start : start + step, head] = project(scores, v[head].T)
    return attended
