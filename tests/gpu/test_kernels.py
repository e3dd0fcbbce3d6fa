"""Each GPU kernel beside the same step in plain torch, in float64 on the CPU."""

import pytest
import torch
from torch.nn import functional

from mmstitch_encoder import kernels
from mmstitch_encoder.towers.nn.attention import Segments
from mmstitch_encoder.towers.nn.linear import Linear, find_activation
from mmstitch_encoder.towers.nn.rope import Rope
from tests.support.towers import error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")

# A few roundings of each.
TOLERANCES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
every_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def noise(dtype, *shape):
    return torch.randn(shape, generator=torch.manual_seed(sum(shape))).to(dtype)


def test_triton_works_here():
    """Or the other tests would compare torch with itself."""
    assert kernels.can_run(torch.ones(1, device="cuda"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("head_width", [64, 72, 80, 96])
def test_attention_stays_inside_each_segment(head_width, dtype):
    lengths = [5, 64, 64, 1, 300, 128, 129, 1023]
    qkv = 2 * noise(dtype, sum(lengths), 3, 4, head_width)
    exact = Segments(lengths, qkv.double(), head_width).attend(qkv.double())
    there = qkv.cuda()
    actual = Segments(lengths, there, head_width).attend(there)
    for rows, expected in zip(actual.split(lengths), exact.split(lengths), strict=True):
        assert error([rows], [expected]) < TOLERANCES[dtype]


def test_a_segment_that_is_not_finite_spoils_no_other():
    qkv = noise(torch.bfloat16, 210, 3, 4, 72).cuda()
    segments = Segments([70, 70, 70], qkv, 72)
    before = segments.attend(qkv)
    qkv[70:140] = torch.nan
    after = segments.attend(qkv)
    assert torch.equal(after[:70], before[:70])
    assert torch.equal(after[140:], before[140:])


@every_dtype
@pytest.mark.parametrize(("heads", "head_width"), [(12, 64), (16, 72)])
def test_rope_rotates_queries_and_keys_and_leaves_values(heads, head_width, dtype):
    qkv = noise(dtype, 37, 3, heads, head_width)
    angles = 5 * noise(torch.float32, 37, head_width // 2)
    exact, there = qkv.double(), qkv.cuda()
    Rope(angles.double()).apply(exact[:, :2])
    Rope(angles.cuda()).apply(there[:, :2])
    assert error([there], [exact]) < TOLERANCES[dtype]
    assert torch.equal(there[:, 2].cpu(), qkv[:, 2])


@every_dtype
@pytest.mark.parametrize("name", ["quick_gelu", "gelu_pytorch_tanh", "gelu"])
def test_a_linear_layer_with_its_activation(name, dtype):
    x, weight, bias = noise(dtype, 37, 64), noise(dtype, 1032, 64) / 8, noise(dtype, 1032)
    activation = find_activation(name)
    exact = activation.in_place(functional.linear(x.double(), weight.double(), bias.double()))
    actual = Linear(weight.cuda(), bias.cuda())(x.cuda(), activation)
    assert error([actual], [exact]) < TOLERANCES[dtype]


@every_dtype
def test_swiglu(dtype):
    from mmstitch_encoder.kernels.activations import swiglu

    gate_up = 3 * noise(dtype, 37, 2 * 3424)
    gate, up = gate_up.double().chunk(2, dim=1)
    assert error([swiglu(gate_up.cuda())], [functional.silu(gate) * up]) < TOLERANCES[dtype]
