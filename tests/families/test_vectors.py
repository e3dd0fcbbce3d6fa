"""Sizes and prompts whose layout was recorded from each family's reference."""

import json
import random
import shutil
from functools import cache
from importlib.resources import files
from itertools import groupby
from pathlib import Path

import pytest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers.integrations.mistral import convert_tekken_tokenizer

from mmstitch import Chat, RawText, Size, TokenIds
from mmstitch.errors import InvalidImageError, InvalidRequestError
from mmstitch.types.layout import Rows
from tests.support import needs
from tests.support.real_sizes import write_configs
from tests.support.services import Tokenizing, open_model

VECTORS = [
    json.loads(p.read_text())
    for p in sorted((Path(__file__).parents[1] / "data/vectors").iterdir())
]
CASES = [case | {"family": file["family"]} for file in VECTORS for case in file["cases"]]
PROMPTS = [prompt for file in VECTORS for prompt in file.get("prompts", [])]
ROLES = {
    "sub_GN": "newline",
    "glb_GN": "separator",
    "image_newline": "newline",
    "image_start": "start",
    "image_end": "end",
    "vocab": "token",
} | dict.fromkeys(["base", "global", "patch", "tile"], "image")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda preset: write_configs(preset, tmp_path_factory.mktemp(preset)))


@pytest.fixture(scope="module")
def geometry(folder):
    return cache(lambda preset, **options: open_model(folder(preset), **options).family.geometry)


@pytest.fixture(scope="module")
def tokenizing(folder):
    """With the real vocabularies."""

    @cache
    def load(preset):
        if preset.startswith("num_crops"):
            source = needs.third_party("families/data/phi-3.5-vision-instruct")
            for name in ("tokenizer.json", "tokenizer_config.json"):
                shutil.copy(source / name, folder(preset))
        else:
            values = json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())
            values["special_tokens"] = Tekkenizer.DEPRECATED_SPECIAL_TOKENS  # it predates that key
            tekken = folder(preset) / "tekken.json"
            tekken.write_text(json.dumps(values))
            tokenizer = convert_tekken_tokenizer(str(tekken), chat_template="unused")
            tokenizer.backend_tokenizer.save(str(folder(preset) / "tokenizer.json"))
        return Tokenizing(folder(preset))

    return load


def roles(layout):
    return [
        role
        for part in layout.parts
        for role in ([part.role] * part.count if isinstance(part, Rows) else ["token"])
    ]


@pytest.mark.parametrize("case", CASES, ids=lambda c: f"{c['preset']}-{c['width']}x{c['height']}")
def test_a_size_gives_the_recorded_layout(geometry, case):
    size = Size(case["width"], case["height"])
    if "mistral_common_grid_rc" in case:
        rounded = geometry(case["preset"], rounding="round").layout(size)
        assert list(rounded.grids["cells"]) == case["mistral_common_grid_rc"]
    if "error" in case:
        with pytest.raises(InvalidImageError, match="too thin"):
            geometry(case["preset"]).layout(size)
        return

    layout = geometry(case["preset"]).layout(size)
    ours = {
        "resized_wh": layout.canvas,
        "content_wh": layout.content,
        "grid_rc": layout.grids["tiles" if case["family"] == "phi3v" else "cells"],
        "tile_grid_rc": layout.grids.get("tiles"),
        "patch_grid_rc": layout.grids.get("patches"),
    }
    assert {k: list(ours[k]) for k in ours if k in case} == {k: case[k] for k in ours if k in case}
    assert (len(roles(layout)), layout.embedding_count) == (case["num_tokens"], case["num_embeds"])
    if runs := case.get("sequence_rle"):
        assert roles(layout) == [ROLES[role] for _, role, count in runs for _ in range(count)]


@pytest.mark.parametrize("prompt", PROMPTS, ids=lambda p: p["name"])
def test_a_prompt_gives_the_recorded_ids(tokenizing, prompt):
    tokenize, sizes = tokenizing(prompt["preset"]), [Size(*wh) for wh in prompt["images_wh"]]
    if "error" in prompt:
        with pytest.raises(InvalidRequestError, match=rf"1 distinct .* for {len(sizes)} image"):
            tokenize(RawText(prompt["text"]), sizes)
        return

    result = tokenize(RawText(prompt["text"]), sizes)
    assert [[i, len(list(run))] for i, run in groupby(result.token_ids)] == prompt["token_ids_rle"]
    placements = [
        {"image": index, "offset": placement.offset, "length": placement.length}
        for index, image in enumerate(result.images)
        for placement in image.placements
    ]
    assert sorted(placements, key=lambda p: p["offset"]) == prompt["placeholders"]
    if ids := prompt.get("one_pass_token_ids"):
        assert tokenize(TokenIds(ids), sizes) == result


def test_phi3s_own_template_gives_the_recorded_ids(tokenizing):
    (recorded,) = (prompt for prompt in PROMPTS if prompt["name"] == "chat, one image")
    tokenize, sizes = tokenizing("num_crops_4"), [Size(1920, 1080)]
    chat = Chat.question("What is shown in this image?", 1)
    assert tokenize(chat, sizes) == tokenize(RawText(recorded["text"]), sizes)


def test_phi3s_unmarked_end_token_is_text_when_typed(tokenizing):
    tokenize = tokenizing("num_crops_4")
    assert 2 in tokenize(RawText("a</s>b")).token_ids
    assert 2 not in tokenize(Chat.question("a</s>b")).token_ids


@pytest.mark.parametrize(
    ("preset", "tokens", "rows"),
    [
        ("pixtral_12b", 4160, 4096),
        ("mistral3", 3080, 3025),
        ("num_crops_4", 781, 781),
        ("num_crops_16", 2653, 2653),
        ("granite_vision_3", 8289, 8289),
        ("llava_1_6", 2928, 2928),
        ("v41_flash", 1024, 1024),
        ("synthetic_ratio_cap", 384, 384),
    ],
)
def test_the_worst_case_is_the_known_one_and_no_size_passes_it(geometry, preset, tokens, rows):
    layout, choose = geometry(preset).layout, random.Random(0)
    worst = layout(geometry(preset).worst_case())
    assert (len(roles(worst)), worst.embedding_count) == (tokens, rows)
    for _ in range(500):
        size = Size(*(int(20 * 500 ** choose.random()) for _ in range(2)))
        assert layout(size).embedding_count <= rows, size


@pytest.mark.parametrize(
    ("real", "preset"),
    [
        ("phi-3.5-vision-instruct", "num_crops_4"),
        ("phi-3-vision-128k-instruct", "num_crops_16"),
        ("deepseek-v4.1-flash", "v41_flash"),
        ("reconstructed/pixtral-12b", "pixtral_12b"),
        ("reconstructed/granite-vision-3.2-2b", "granite_vision_3"),
    ],
)
def test_the_published_configs_give_the_presets_geometry(geometry, real, preset):
    assert open_model(needs.third_party(f"families/data/{real}")).family.geometry == geometry(
        preset
    )


def test_devstrals_config_gives_mistral3s_geometry(geometry, tmp_path):
    config = needs.third_party("families/data/devstral-small-2-24b/config.json")
    (write_configs("mistral3", tmp_path) / "config.json").write_bytes(config.read_bytes())
    assert open_model(tmp_path).family.geometry == geometry("mistral3")
