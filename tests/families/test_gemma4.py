"""What is particular to Gemma 4, judged by transformers."""

import pytest
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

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
from tests.support.services import Embedder, Tokenizing, open_model


async def test_ids_and_rows_under_another_budget(checkpoint):
    options = {"max_soft_tokens": 140}
    assert_same_ids(checkpoint("gemma4"), seeded_sizes(20), options, **options)
    await assert_same_rows(checkpoint("gemma4"), [(70, 41), (2, 400)], options, **options)


@pytest.mark.parametrize("budget", [70, 140, 280, 560, 1120])
def test_the_canvas_at_the_released_size_is_the_references(tmp_path, budget):
    def reference(width, height):
        return get_aspect_ratio_preserving_size(height, width, 16, budget * 9, 3)

    model = open_model(write_configs("gemma4_e4b", tmp_path), max_soft_tokens=budget)
    assert_same_canvases(model.family.geometry, reference)
    assert model.info.worst_case.embedding_count == budget


async def test_the_small_models_design_gives_the_references_answer(tmp_path, services):
    """They have clipped layers, an input for each layer, shared keys, and only causal attention."""
    folder, images = checkpoints.gemma4(tmp_path, small=True), [png(90, 40), png(30, 70)]
    await assert_same_rows(folder)
    client, chat = (await services.gateway(folder)).client, Chat.question("What?", 2)
    answer = await client.generate(chat, images, Sampling(max_tokens=8))
    assert (answer.token_ids, answer.text) == Reference(folder).greedy(chat, images, 8)
    assert not any(run.bidirectional for _, run in Tokenizing(folder)(chat, images).runs)


async def test_rows_with_shared_heads_other_cells_and_normalised_pixels(tmp_path):
    vision = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
    vision |= {"pooling_kernel_size": 2, "rope_theta": 7.0, "rms_norm_eps": 0.1}
    pixels = {"do_normalize": True, "image_mean": [0.1, 0.5, 0.7], "image_std": [0.3, 1, 2]}
    folder = altered(
        checkpoints.gemma4(tmp_path / "plain", **vision),
        tmp_path / "m",
        processor_config=lambda config: config["image_processor"].update(pixels),
    )
    await assert_same_rows(folder)


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        (
            "vision_config",
            {"position_embedding_size": 200},
            "^config.json: vision_config: position_e",
        ),
        ("vision_config", {"pooling_kernel_size": 2}, "config.json.s vision_config has 2 and 2"),
        ("vision_config", {"num_key_value_heads": 3}, "not a multiple of num_key_value_heads 3"),
        ("text_config", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (None, {"vision_config": None}, "has no vision_config"),
        (None, {"model_type": "gemma4_unified"}, "unsupported type 'gemma4_unified'"),
    ],
)
def test_a_config_that_we_cannot_read_is_refused(checkpoint, tmp_path, section, change, cause):
    def edit(config):
        config.get(section, config).update(change)

    with pytest.raises(SetupError, match=cause):
        Embedder(altered(checkpoint("gemma4"), tmp_path / "m", config=edit))


def test_a_budget_that_the_reference_lacks_is_refused(checkpoint):
    with pytest.raises(SetupError, match=r"max_soft_tokens.*100 is not one of 70, 140"):
        open_model(checkpoint("gemma4"), max_soft_tokens=100)
