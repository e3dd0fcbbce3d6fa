"""The image processor's settings, in the forms in which they are saved. transformers judges."""

import pytest
import transformers

from mmstitch import Chat, Size
from mmstitch.errors import SetupError
from tests.support.checkpoints import altered, with_image_settings
from tests.support.parity import assert_same_ids
from tests.support.pictures import png
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.services import Embedder, Tokenizing, open_model

IMAGES = [png(136, 88), png(9, 7)]  # one is shrunk, and one is grown
BUDGET = {"min_pixels": 6 * 64, "max_pixels": 12 * 64}
EDGES = {"shortest_edge": 9 * 64, "longest_edge": 30 * 64}
NULL_EDGES = dict.fromkeys(EDGES)

LOADED = {
    "null edges, the budget beside": ("qwen2_5_vl", {"size": NULL_EDGES, **BUDGET}),
    "no size, the budget beside": ("qwen2_5_vl", {"size": None, **BUDGET}),
    "the budget inside and beside": ("qwen2_5_vl", {"size": BUDGET, **BUDGET}),
    "edges, outranked": ("qwen2_5_vl", {"size": EDGES | BUDGET, **BUDGET}),
    "edges, nulls beside": ("qwen3_vl", {"size": EDGES, **dict.fromkeys(BUDGET)}),
    "one of each": ("qwen3_vl", {"size": {"shortest_edge": 64}, "max_pixels": 768}),
    "no size at all": ("qwen2_5_vl", {"size": None}),
    "a number": ("mistral3", {"size": 32}),
    "a square": ("pixtral", {"size": {"height": 32, "width": 32}}),
    "a list": ("gemma3", {"size": [32, 32]}),
    "numbers for size and crop_size": ("llava_next", {"size": 16, "crop_size": 16}),
    "null switches": ("idefics3", dict.fromkeys(["do_normalize", "do_image_splitting"])),
}
REFUSED = {
    "the budget inside": ({"size": BUDGET}, r"size\.min_pixels: transformers refuses"),
    "half beside": ({"size": BUDGET, "min_pixels": 64}, r"size\.max_pixels: .* beside size"),
    "two budgets inside": ({"size": EDGES | BUDGET}, r"size\.min_pixels"),
    "null edges alone": ({"size": NULL_EDGES}, r"size\.shortest_edge is not set"),
    "one edge": ({"size": {"shortest_edge": 64}}, r"size\.longest_edge is not set"),
    "a height and a width": ({"size": {"height": 64, "width": 64}}, r"size\.shortest_edge"),
    "a number": ({"size": 64}, "size: "),
}


@pytest.mark.parametrize("form", LOADED)
async def test_a_form_that_transformers_loads_gives_its_ids_and_rows(checkpoint, tmp_path, form):
    name, settings = LOADED[form]
    folder = with_image_settings(checkpoint(name), tmp_path / "m", **settings)
    reference = Reference(folder)
    ids = Tokenizing(folder)(Chat.question("What?", 2), IMAGES).token_ids
    assert ids == reference.token_ids("What?", IMAGES)
    rows = await Embedder(folder)(IMAGES[0])
    assert relative_error(rows, reference.embedding(IMAGES[0])) < FLOAT32_PARITY


@pytest.mark.parametrize("form", REFUSED)
def test_a_qwen_size_that_transformers_refuses_is_refused_by_name(checkpoint, tmp_path, form):
    settings, cause = REFUSED[form]
    folder = with_image_settings(checkpoint("qwen2_5_vl"), tmp_path / "m", **settings)
    with pytest.raises(ValueError, match="size"):
        Reference(folder).token_ids("", IMAGES)
    with pytest.raises(SetupError, match=rf"^preprocessor_config\.json: {cause}"):
        open_model(folder)


def test_image_options_stand_in_for_a_budget_that_is_refused(checkpoint, tmp_path):
    source = checkpoint("qwen2_5_vl")
    folder = with_image_settings(source, tmp_path / "m", size=BUDGET)
    ids = Tokenizing(folder, **BUDGET)(Chat.question("What?", 2), IMAGES).token_ids
    assert ids == Reference(source, **BUDGET).token_ids("What?", IMAGES)


@pytest.mark.parametrize("name", ["idefics3", "pixtral"])
def test_a_size_that_we_cannot_follow_is_refused_and_not_read_as_the_default(
    checkpoint, tmp_path, name
):
    size = {"height": 32, "width": 48}
    folder = with_image_settings(checkpoint(name), tmp_path / "m", size=size)
    with pytest.raises(SetupError, match="image_processor: size: it must give a longest_edge"):
        open_model(folder)


def test_settings_nested_in_the_processors_outrank_an_older_file(checkpoint, tmp_path):
    folder = altered(checkpoint("pixtral"), tmp_path / "m")
    transformers.PixtralImageProcessorPil(size={"longest_edge": 8}).save_pretrained(folder)
    ids = Tokenizing(folder)(Chat.question("What?", 2), IMAGES).token_ids
    assert ids == Reference(folder).token_ids("What?", IMAGES)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("qwen2_5_vl", "max_pixels", 600),
        ("internvl", "crop_to_patches", False),
        ("gemma4", "max_soft_tokens", 140),
    ],
)
def test_another_value_of_an_option_in_the_tokenizers_config_is_refused(
    checkpoint, tmp_path, name, option, value
):
    source = checkpoint(name)
    folder = altered(source, tmp_path / "m", tokenizer_config=lambda c: c.update({option: value}))
    with pytest.raises(SetupError, match=rf"^tokenizer_config\.json: {option}: "):
        open_model(folder)
    assert_same_ids(folder, [Size(200, 90)], {option: value})


def test_the_same_budget_in_the_tokenizers_config_does_no_harm(checkpoint, tmp_path):
    source = with_image_settings(checkpoint("qwen2_5_vl"), tmp_path / "source", **BUDGET)
    folder = altered(source, tmp_path / "m", tokenizer_config=lambda c: c.update(BUDGET))
    assert_same_ids(folder, [Size(200, 90)])
    assert_same_ids(folder, [Size(200, 90)], {"max_pixels": 2000}, max_pixels=2000)
