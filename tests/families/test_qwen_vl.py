"""What is particular to the Qwen families, judged by transformers."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from mmstitch import Chat, ImagePart, Message, Sampling, Size, TokenizedPrompt
from mmstitch.errors import SetupError
from mmstitch.models.families.qwen2_vl import QwenGeometry
from mmstitch_gateway.backends.local import placing
from tests.support.checkpoints import QWEN, altered, with_tensors
from tests.support.pictures import png
from tests.support.processes import run
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.services import Embedder, Tokenizing, open_model

CHAT = Chat([Message("user", [ImagePart(1), "Compare", ImagePart(0), ImagePart(1), "the two."])])
IMAGES = [png(90, 40), png(30, 70)]


@pytest.mark.parametrize(
    ("patch", "least", "most"),
    [(14, 56**2, 28**2 * 16384), (16, 256**2, 4096**2), (14, 28**2 * 256, 28**2 * 256)],
)
def test_the_released_budgets_give_the_references_sizes(patch, least, most):
    geometry, choose = QwenGeometry(least, most, patch, 2), random.Random(0)
    worst = geometry.layout(geometry.worst_case()).embedding_count
    for _ in range(5000):
        size = Size(*(int(12_000 ** choose.random()) for _ in range(2)))
        if max(size) <= 200 * min(size):
            layout = geometry.layout(size)
            assert layout.canvas[::-1] == smart_resize(*size[::-1], 2 * patch, least, most), size
            assert layout.embedding_count <= worst, size


@pytest.mark.parametrize(("least", "most"), [(1, 1), (4, 13), (50, 50), (30, 211), (300, 307)])
def test_no_size_has_more_rows_than_the_worst_case(least, most):
    geometry = QwenGeometry(least * 64, most * 64, 4, 2)
    sizes = [(h, w) for h in range(1, 150, 3) for w in range(h, 200 * h + 1, 1 + h)]
    areas = (np.prod(smart_resize(*size, 8, least * 64, most * 64)) // 64 for size in sizes)
    assert max(areas) == geometry.layout(geometry.worst_case()).embedding_count


async def test_the_budget_is_an_image_option(checkpoint):
    folder, options = checkpoint("qwen2_5_vl"), {"min_pixels": 3000, "max_pixels": 9000}
    reference = Reference(folder, size={"shortest_edge": 3000, "longest_edge": 9000})
    tokenize, embed = Tokenizing(folder, **options), Embedder(folder, **options)
    for image in (png(20, 9), png(300, 170)):
        ids = tokenize(Chat.question("What?", 1), [image]).token_ids
        assert ids == reference.token_ids("What?", [image])
        assert relative_error(await embed(image), reference.embedding(image)) < FLOAT32_PARITY
    with pytest.raises(SetupError, match=r"min_pixels \(256\) is over max_pixels \(100\)"):
        open_model(folder, max_pixels=100)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_5"])
async def test_prepare_gives_the_references_positions(checkpoint, services, name):
    client = (await services.gateway(checkpoint(name), backend="none")).client
    reference = Reference(checkpoint(name))
    expected, _ = reference.model.model.get_rope_index(**reference.inputs(CHAT, IMAGES))
    prompt = (await client.prepare(CHAT, IMAGES)).prompt
    assert np.array_equal(prompt.position_ids(), expected[:, 0])
    text = await client.tokenize("What?")
    assert text.position_ids().tolist() == [list(range(len(text.token_ids)))] * 3


def test_the_command_prints_the_grid_and_the_levels(checkpoint):
    arguments = ("--model", checkpoint("qwen3_vl"), "--image", "64x24", "--json", "What?")
    printed = json.loads(run("tokenize", *arguments).stdout)
    (only,) = printed["images"][0]["placements"][0]["runs"]
    assert only["position_grid"] == {"rows": 3, "columns": 8}
    assert (printed["embedding_width"], printed["embedding_levels"]) == (3 * 64, 3)


def plain_positions(monkeypatch):
    ids = TokenizedPrompt.position_ids
    monkeypatch.setattr(TokenizedPrompt, "position_ids", lambda p: ids(replace(p, images=())))


def swapped_axes(monkeypatch):
    ids = TokenizedPrompt.position_ids
    monkeypatch.setattr(TokenizedPrompt, "position_ids", lambda p: ids(p)[[0, 2, 1]])


def levels_in_order(*order):
    def fault(monkeypatch):
        hook = placing._hook
        monkeypatch.setattr(
            placing, "_hook", lambda m, at, rows, held: hook(m, at, [rows[i] for i in order], held)
        )

    return fault


@pytest.mark.parametrize("name", QWEN)
async def test_the_answer_shows_wrong_positions_and_wrong_levels(checkpoint, services, name):
    client = (await services.gateway(checkpoint(name))).client
    expected, _ = Reference(checkpoint(name)).greedy(CHAT, IMAGES, 24)
    assert (await client.generate(CHAT, IMAGES, Sampling(24))).token_ids == expected
    faults = [plain_positions, swapped_axes]
    if name.startswith("qwen3_vl"):
        faults += [levels_in_order(0), levels_in_order(0, 2, 1)]
    for fault in faults:
        with pytest.MonkeyPatch.context() as monkeypatch:
            fault(monkeypatch)
            assert (await client.generate(CHAT, IMAGES, Sampling(24))).token_ids != expected, fault


async def test_without_a_generation_config_an_answer_ends_with_its_turn(
    checkpoint, services, tmp_path
):
    source = checkpoint("qwen3_5")
    reference = Reference(source)
    expected, _ = reference.greedy(CHAT, IMAGES, 3)
    end = reference.processor.tokenizer.convert_ids_to_tokens(expected[-1])
    folder = altered(
        source,
        tmp_path / "released",
        without=["generation_config.json"],
        tokenizer_config=lambda config: config.update(eos_token=end),
    )
    answer = await (await services.gateway(folder)).client.generate(CHAT, IMAGES, Sampling(24))
    assert (answer.token_ids, answer.summary.finish_reason) == (expected, "stop")


def test_configs_as_transformers_4_saved_them_give_the_same_model(checkpoint, tmp_path):
    def flatten(config):
        text = config.pop("text_config")
        config |= {name: text[name] for name in ("hidden_size", "max_position_embeddings")}
        del config["vision_config"]["rope_parameters"]

    def old_budget(config):
        size = config["size"]
        config["size"] = {"min_pixels": size["shortest_edge"], "max_pixels": size["longest_edge"]}
        config |= config["size"]

    new = checkpoint("qwen2_vl")
    old = altered(new, tmp_path / "m", config=flatten, preprocessor_config=old_budget)
    assert Embedder(old).pipeline.fingerprint == Embedder(new).pipeline.fingerprint
    assert Tokenizing(old)(CHAT, IMAGES) == Tokenizing(new)(CHAT, IMAGES)


def packed(*parts):
    def quantise(tensors, layer):
        del tensors[f"{layer}.weight"]
        tensors |= {f"{layer}.{part}": torch.zeros(4, 4, dtype=torch.int32) for part in parts}

    return quantise


def fp8(tensors, layer):
    tensors[f"{layer}.weight"] = tensors[f"{layer}.weight"].to(torch.float8_e4m3fn)
    tensors[f"{layer}.weight_scale_inv"] = torch.ones(1, 1)


@pytest.mark.parametrize(
    "quantise",
    [fp8, packed("qweight", "qzeros", "scales"), packed("weight_packed", "weight_shape")],
    ids=["fp8", "awq and gptq", "compressed-tensors"],
)
def test_only_the_language_model_may_be_quantised(checkpoint, tmp_path, quantise):
    plain = checkpoint("qwen3_vl")

    def with_quantised(layer):
        return with_tensors(plain, tmp_path / layer, lambda tensors: quantise(tensors, layer))

    text = with_quantised("model.language_model.layers.0.mlp.down_proj")
    assert Embedder(text).pipeline.fingerprint == Embedder(plain).pipeline.fingerprint
    with pytest.raises(SetupError, match=r"model.visual.blocks.1.attn.qkv.weight is quantised"):
        Embedder(with_quantised("model.visual.blocks.1.attn.qkv"))
