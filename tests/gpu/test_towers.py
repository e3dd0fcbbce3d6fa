"""Every tower on the device at hand. `make test-gpu` runs these alone, with no network or Redis."""

import pytest
import torch

from bench import gpu
from mmstitch_cli.bench.photos import photo
from mmstitch_encoder.towers.nn import attention
from tests.support.real_sizes import TOWERS
from tests.support.towers import DEVICE, FLOAT32_PARITY, RandomTower, error

FILES = [photo(0, 380, 260), photo(1, 130, 390)]
on_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="it needs a GPU")


@pytest.mark.parametrize("preset", TOWERS)
def test_float32_and_bfloat16_meet_parity_in_a_mixed_batch(preset, tmp_path):
    tower = RandomTower(preset, tmp_path)
    ours, half = (tower.ours(dtype) for dtype in ("float32", "bfloat16"))
    if tower.has_reference:
        exact = tower.theirs("float32")(FILES)
        allowed = 2 * error(tower.theirs("bfloat16")(FILES), exact)
    else:  # tests/families has these two beside their recordings
        exact, allowed = tower.ours("float32", batch_tokens=1)(FILES), 0.1
    assert error(ours.in_one_batch(FILES), exact) < FLOAT32_PARITY
    assert 0 < error(half.in_one_batch(FILES), exact) <= allowed
    assert 0 < error(half(FILES), exact) <= allowed


def test_the_benchmark_runs(capsys):
    gpu.main(["--images", "2", "qwen2_5_vl_7b", "v41_flash"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[-2:]] == ["qwen2_5_vl_7b", "v41_flash"]


def test_the_variable_length_kernel_takes_our_arguments(monkeypatch):
    """On the meta device, torch checks the call's shapes and runs nothing."""
    monkeypatch.setattr(attention, "has_variable_length_kernel", lambda *_: True)
    qkv = torch.empty(10, 3, 2, 72, dtype=torch.bfloat16, device="meta")
    monkeypatch.delattr(attention.Segments, "_attend_by_group")
    assert attention.Segments([3, 7], qkv, 72).attend(qkv).shape == (10, 144)


@on_gpu
@pytest.mark.parametrize("head_width", [64, 72, 80])
def test_variable_length_attention_is_each_segments_own(head_width):
    lengths = [5, 64, 64, 1, 300]
    qkv = torch.randn(sum(lengths), 3, 4, head_width, generator=torch.manual_seed(0)).half()
    exact = attention.Segments(lengths, qkv.float(), head_width).attend(qkv.float())
    there = qkv.cuda()
    assert error([attention.Segments(lengths, there, head_width).attend(there)], [exact]) < 2e-3


@on_gpu
def test_out_of_memory_splits_the_batch_and_fails_only_the_image_that_cannot_fit(tmp_path):
    ours = RandomTower("qwen2_5_vl_7b", tmp_path).ours("bfloat16", batch_tokens=10**6)
    small = [photo(seed, 448, 448) for seed in range(48)]
    expected = ours(small)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**29) / total)
    try:
        large, *rows = ours([photo(0, 4000, 3000), *small], return_exceptions=True)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert isinstance(large, torch.OutOfMemoryError)
    assert error(rows, expected) < 0.1
