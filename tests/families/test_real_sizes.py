"""Each tower at its released size, with random weights. `make test-real-sizes` runs these."""

import math
import re

import pytest

from tests.support.pictures import png
from tests.support.real_sizes import RandomTensors, has_class, vision_shapes, write_configs
from tests.support.towers import FLOAT32_PARITY, Ours, Theirs, error

pytestmark = pytest.mark.real_sizes


@pytest.mark.parametrize(
    ("preset", "size", "shape", "parameters", "unused"),
    [
        ("pixtral_12b", (320, 240), (300, 5120), 435e6, None),
        ("mistral3", (320, 240), (108, 5120), 439e6, None),
        ("num_crops_4", (672, 336), (457, 3072), 325.5e6, r"layers\.23\.|post_layernorm"),
        ("granite_vision_3", (384, 384), (1485, 2048), 442e6, r"\.head\.|post_layernorm"),
        ("llava_1_5", (640, 480), (576, 4096), 324.5e6, r"layers\.23\.|post_layernorm"),
        ("llava_1_6", (672, 336), (1752, 4096), 324.5e6, r"layers\.23\.|post_layernorm"),
        ("v41_flash", (640, 480), (206, 5120), 970_536_960 / 2, None),
        ("smolvlm_256m", (640, 480), (832, 576), 93.5e6, None),
        ("qwen2_vl_7b", (320, 240), (99, 3584), 675.8e6, None),
        ("qwen2_5_vl_7b", (320, 240), (99, 3584), 676.6e6, None),
        ("qwen3_vl_8b", (320, 240), (80, 4 * 4096), 576.4e6, None),
        ("qwen3_5_9b", (320, 240), (80, 4096), 456e6, None),
        ("internvl3_5_8b", (640, 320), (768, 4096), 337.6e6, None),
        ("glm_4_1v_9b", (320, 240), (99, 4096), 892.5e6, None),
        ("glm_ocr", (320, 240), (99, 1536), 434.1e6, None),
        ("paddleocr_vl", (320, 240), (192, 1024), 439e6, None),
        ("gemma4_e4b", (320, 240), (266, 2560), 169.3e6, None),
        ("gemma4_31b", (320, 240), (266, 5376), 575.7e6, None),
        ("gemma3_4b", (320, 240), (256, 2560), 419.8e6, None),
    ],
)
def test_a_tower_reads_the_released_tensors_and_gives_the_references_rows(
    tmp_path, preset, size, shape, parameters, unused
):
    tensors = RandomTensors(vision_shapes(write_configs(preset, tmp_path)))
    assert sum(map(math.prod, tensors.shapes.values())) == pytest.approx(parameters, rel=2e-3)
    (rows,) = Ours(tmp_path, tensors, "float32")([png(*size)])
    assert rows.shape == shape
    assert tensors.were_read == {n for n in tensors.names if not (unused and re.search(unused, n))}
    if has_class(tmp_path):
        assert error([rows], Theirs(tmp_path, tensors, "float32")([png(*size)])) < FLOAT32_PARITY
