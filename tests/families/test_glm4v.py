"""What is particular to GLM-4.xV and GLM-OCR, judged by transformers."""

import pytest
from transformers.models.glm4v.image_processing_pil_glm4v import smart_resize

from mmstitch import Chat, Sampling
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
from tests.support.services import Embedder, open_model


async def test_a_budget_counts_the_image_twice_as_the_references_size_does(checkpoint):
    options = {"min_pixels": 1500, "max_pixels": 3001}
    size = {"shortest_edge": 1500, "longest_edge": 3001}
    assert_same_ids(checkpoint("glm4v"), seeded_sizes(20), options, size=size)
    await assert_same_rows(checkpoint("glm4v"), options=options, size=size)


@pytest.mark.parametrize(("least", "most"), [(12544, 9633792), (200_000, 200_000), (1, 9000)])
def test_the_canvas_at_the_released_size_is_the_references(tmp_path, least, most):
    def reference(width, height):
        return smart_resize(2, height, width, min_pixels=least, max_pixels=most)

    model = open_model(write_configs("glm_4_1v_9b", tmp_path), min_pixels=least, max_pixels=most)
    assert_same_canvases(model.family.geometry, reference)


@pytest.mark.parametrize("model_type", ["glm4v_moe", "glm46v"])
async def test_the_other_model_types_give_the_references_answer(tmp_path, services, model_type):
    folder, images = checkpoints.glm(tmp_path, model_type), [png(90, 40), png(30, 70)]
    await assert_same_rows(folder)
    client, chat = (await services.gateway(folder)).client, Chat.question("What?", 2)
    answer = await client.generate(chat, images, Sampling(max_tokens=8))
    assert (answer.token_ids, answer.text) == Reference(folder).greedy(chat, images, 8)


@pytest.mark.parametrize(
    ("model_type", "vision"),
    [
        ("glm4v", {"attention_bias": True, "spatial_merge_size": 3, "temporal_patch_size": 1}),
        ("glm_ocr", {"attention_bias": False, "rms_norm_eps": 0.1, "rope_theta": 50.0}),
        ("glm46v", {"model_type": "glm_ocr_vision"}),
    ],
)
async def test_rows_on_other_configs(tmp_path, model_type, vision):
    await assert_same_rows(checkpoints.glm(tmp_path, model_type, vision))


def test_the_language_models_keys_may_stand_at_the_top_of_the_config(checkpoint, tmp_path):
    def flatten(config):
        config.update(config.pop("text_config") | {"model_type": "glm4v"})

    family = open_model(altered(checkpoint("glm4v"), tmp_path / "m", config=flatten)).family
    assert (family.embedding_width, family.context_length) == (64, 2048)


@pytest.mark.parametrize(
    ("vision", "preprocessor", "cause"),
    [
        ({"out_hidden_size": 32}, {}, "out_hidden_size 32 is not"),
        ({"rope_parameters": {"rope_type": "yarn"}}, {}, "rope_type"),
        ({}, {"temporal_patch_size": 1}, "temporal_patch_size is 1, but config.json's vision_c"),
        ({}, {"merge_size": 1}, "merge_size is 1, but .* has spatial_merge_size 2"),
        ({}, {"size": {"min_pixels": 1, "max_pixels": 99}}, "shortest_edge"),
        ({}, {"patch_expand_factor": 2}, "patch_expand_factor"),
    ],
)
def test_a_config_that_we_cannot_read_is_refused(checkpoint, tmp_path, vision, preprocessor, cause):
    folder = altered(
        checkpoint("glm4v"),
        tmp_path / "m",
        config=lambda config: config["vision_config"].update(vision),
        preprocessor_config=lambda config: config.update(preprocessor),
    )
    with pytest.raises(SetupError, match=cause):
        Embedder(folder)
