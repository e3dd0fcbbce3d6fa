"""Whichever kernels this processor would choose, these are checked beside torch's own."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from mmstitch_encoder.towers.nn import attention, onednn
from tests.support.pictures import png
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import Embedder

pytestmark = pytest.mark.skipif(not onednn.can_project(torch.ones(1)), reason="it needs x86")


def test_attention_in_blocks_of_queries_is_torchs(monkeypatch):
    monkeypatch.setattr(onednn, "should_attend", lambda _, length: length > 100)
    lengths = [1500, 1500, 7, 2100]
    qkv = 2 * torch.randn(sum(lengths), 3, 2, 24, generator=torch.manual_seed(0))
    expected = [
        functional.scaled_dot_product_attention(*one.double().permute(1, 2, 0, 3)).transpose(0, 1)
        for one in qkv.split(lengths)
    ]
    actual = attention.Segments(lengths, qkv, 24).attend(qkv)
    assert relative_error(actual, torch.cat(expected).flatten(1)) < 1e-5


def other_signature(x, weight):
    raise NotImplementedError


def other_meaning(x, weight, bias, *fused):
    return x @ weight.T


def operators(linear):
    return SimpleNamespace(
        _reorder_linear_weight=lambda weight, _: weight, _linear_pointwise=linear
    )


@pytest.mark.parametrize(
    "private",
    [SimpleNamespace(), operators(other_signature), operators(other_meaning)],
    ids=["removed", "other signature", "other meaning"],
)
async def test_a_torch_without_the_private_operators_gives_the_references_rows(
    private, tiny, reference, monkeypatch, request, caplog
):
    image = png(90, 40)
    expected = reference.embedding(image)
    monkeypatch.setattr(torch.ops, "mkldnn", private)
    onednn.has_kernels.cache_clear()
    request.addfinalizer(onednn.has_kernels.cache_clear)
    assert relative_error(await Embedder(tiny)(image), expected) < FLOAT32_PARITY
    assert "not using oneDNN" in caplog.text
