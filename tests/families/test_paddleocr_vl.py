"""What is particular to PaddleOCR-VL, judged by transformers."""

import pytest
from transformers.models.paddleocr_vl.image_processing_pil_paddleocr_vl import smart_resize

from mmstitch.errors import SetupError
from tests.support import checkpoints
from tests.support.checkpoints import altered
from tests.support.parity import (
    assert_same_canvases,
    assert_same_ids,
    assert_same_rows,
    seeded_sizes,
)
from tests.support.pictures import png
from tests.support.real_sizes import write_configs
from tests.support.reference import Reference
from tests.support.services import open_model

BUDGET = {"min_pixels": 700, "max_pixels": 2000}


@pytest.mark.parametrize(("least", "most"), [(147384, 2822400), (200_000, 200_000), (1, 9000)])
def test_the_canvas_at_the_released_size_is_the_references(tmp_path, least, most):
    def reference(width, height):
        return smart_resize(height, width, min_pixels=least, max_pixels=most)

    model = open_model(write_configs("paddleocr_vl", tmp_path), min_pixels=least, max_pixels=most)
    assert_same_canvases(model.family.geometry, reference)


async def test_configs_in_the_released_checkpoints_form(checkpoint, tmp_path):
    """The language model's keys are at the top, and the budget is both in `size` and beside it."""

    def flatten(config):
        config.update(config.pop("text_config") | {"model_type": "paddleocr_vl"})
        config["vision_config"]["model_type"] = "paddleocr_vl"

    folder = altered(
        checkpoint("paddleocr_vl"),
        tmp_path / "m",
        config=flatten,
        preprocessor_config=lambda config: config.update(BUDGET, size=BUDGET),
    )
    assert_same_ids(folder, seeded_sizes(20))
    await assert_same_rows(folder)


async def test_rows_on_another_config(tmp_path):
    vision = {"spatial_merge_size": 3, "image_size": 90, "rope_theta": 50.0, "layer_norm_eps": 0.1}
    await assert_same_rows(checkpoints.paddleocr_vl(tmp_path, **vision))


def test_a_budget_that_is_only_inside_size_is_refused_as_by_the_reference(checkpoint, tmp_path):
    folder = altered(
        checkpoint("paddleocr_vl"),
        tmp_path / "m",
        preprocessor_config=lambda config: config.update(size=BUDGET),
    )
    with pytest.raises(ValueError, match="size"):
        Reference(folder).inputs("", [png(9, 9)])
    with pytest.raises(SetupError, match=r"size\.min_pixels: transformers refuses it there"):
        open_model(folder)
