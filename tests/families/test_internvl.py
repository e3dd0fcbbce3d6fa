"""What is particular to InternVL, judged by transformers."""

import pytest
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

from mmstitch import Size
from mmstitch.errors import SetupError
from tests.support import checkpoints
from tests.support.checkpoints import altered
from tests.support.parity import assert_same_ids, assert_same_rows, seeded_sizes
from tests.support.real_sizes import write_configs
from tests.support.services import Embedder, open_model

LARGE_TOWER = {"norm_type": "rms_norm", "use_qk_norm": True, "attention_bias": False}


@pytest.mark.parametrize(
    "options", [{}, {"min_patches": 4, "max_patches": 9}, {"crop_to_patches": False}], ids=str
)
async def test_ids_and_rows_under_each_option(checkpoint, options):
    assert_same_ids(checkpoint("internvl"), seeded_sizes(20), options, **options)
    await assert_same_rows(checkpoint("internvl"), options=options, **options)


@pytest.mark.parametrize(("least", "most"), [(1, 12), (3, 40)])
def test_the_grid_at_the_released_size_is_the_references(tmp_path, least, most):
    folder = write_configs("internvl3_5_8b", tmp_path)
    geometry = open_model(folder, min_patches=least, max_patches=most).family.geometry
    ties = [Size(w * k, h * k) for w in range(1, 9) for h in range(1, 9) for k in (56, 224, 448)]
    for size in [*ties, *seeded_sizes(1000, 1, 9000)]:
        columns, rows = get_optimal_tiled_canvas(size[::-1], (448, 448), least, most)
        assert geometry.layout(size).grids["tiles"] == (rows, columns), size


@pytest.mark.parametrize(
    "settings",
    [
        {"vision": LARGE_TOWER},
        {"vision": {"use_mean_pooling": False, "use_absolute_position_embeddings": False}},
        {"vision": {"use_mean_pooling": False}, "vision_feature_layer": 2},
        {"vision": {"image_size": 24}, "downsample_ratio": 0.25, "vision_feature_layer": -2},
    ],
    ids=["the 6B tower's blocks", "a last norm", "the last layer by number", "other sizes"],
)
async def test_rows_on_other_configs(tmp_path, settings):
    await assert_same_rows(checkpoints.internvl(tmp_path, **settings))


@pytest.mark.parametrize(
    ("change", "vision", "cause"),
    [
        ({"downsample_ratio": 0.3}, {}, "downsample_ratio of 0.3"),
        ({"vision_feature_select_strategy": "full"}, {}, "vision_feature_select_strategy"),
        ({"vision_feature_layer": [1, 2]}, {}, "vision_feature_layer"),
        ({}, {"patch_size": [4, 8]}, "patch_size.* is not a square"),
        ({}, {"num_attention_heads": 3}, "does not divide into 3 heads"),
        ({"model_type": "internvl_chat"}, {}, "unsupported type 'internvl_chat'"),
    ],
)
def test_a_config_that_we_cannot_read_is_refused(checkpoint, tmp_path, change, vision, cause):
    def edit(config):
        config.update(change)
        config["vision_config"].update(vision)

    with pytest.raises(SetupError, match=cause):
        Embedder(altered(checkpoint("internvl"), tmp_path / "m", config=edit))


def test_the_least_number_of_tiles_may_not_pass_the_most(checkpoint):
    with pytest.raises(SetupError, match=r"min_patches \(7\) is over max_patches \(6\)"):
        open_model(checkpoint("internvl"), min_patches=7)
