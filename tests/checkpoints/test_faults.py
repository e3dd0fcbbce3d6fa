"""A fault in a config stops the start, with the file that has it and the key."""

import json
import re

import pytest

from mmstitch.errors import SetupError
from mmstitch.models.families.video import load_video_family
from tests.support.checkpoints import altered
from tests.support.services import Embedder, Tokenizing, open_model

NESTED = "processor_config.json"
# The checkpoint, the file, the path of a key in it, and a value that cannot be right.
FAULTS = [
    ("idefics3", NESTED, "image_processor", "x"),
    ("idefics3", NESTED, "image_processor.image_std", "x"),
    ("idefics3", NESTED, "image_processor.size.longest_edge", "x"),
    ("idefics3", NESTED, "image_processor.size.longest_edge", 97),
    ("idefics3", NESTED, "image_processor.max_image_size", {"longest_edge": 64}),
    ("gemma3", NESTED, "image_processor.pan_and_scan_max_num_crops", 0),
    ("gemma3", NESTED, "image_processor.size", 64),
    ("gemma3", NESTED, "image_processor.size.width", "x"),
    ("llava_next", NESTED, "image_processor.crop_size", 32),
    ("llava_next", NESTED, "image_processor.image_grid_pinpoints", [[16, 16]]),
    ("phi3v", "preprocessor_config.json", "num_crops", 0),
    ("qwen2_5_vl", "preprocessor_config.json", "merge_size", 3),
    ("qwen2_5_vl", "preprocessor_config.json", "max_pixels", 1),
    ("idefics3", "config.json", "model_type", "bert"),
    ("idefics3", "config.json", "image_token_id", 300),
    ("idefics3", "config.json", "vision_config.hidden_act", "x"),
    ("idefics3", "config.json", "vision_config.num_attention_heads", 7),
    ("gemma3", "config.json", "mm_tokens_per_image", 15),
    ("llava_next", "config.json", "vision_config.model_type", ["x"]),
    ("llava_next", "config.json", "vision_feature_layer", 9),
    ("qwen2_5_vl", "config.json", "vision_config.window_size", 1),
    ("qwen3_vl", "config.json", "vision_config.deepstack_visual_indexes", [9]),
    ("idefics3", "tokenizer_config.json", "added_tokens_decoder", {"9": {"special": True}}),
    ("idefics3", "tokenizer_config.json", "eos_token", {"content": 1}),
    ("idefics3", "tokenizer_config.json", "extra_special_tokens", "x"),
    ("idefics3", "special_tokens_map.json", "eos_token", {}),
    ("idefics3", "added_tokens.json", "<cell>", "x"),
    ("idefics3", "tokenizer_config.json", "chat_template", 1),
    ("idefics3", "chat_template.json", "chat_template", [{"name": "default"}]),
    ("idefics3", NESTED, "chat_template", "{% if %}"),
]


def set_key(path, key, value):
    values = section = json.loads(path.read_text()) if path.exists() else {}
    *parents, last = key.split(".")
    for parent in parents:
        section = section.setdefault(parent, {})
    section[last] = value
    path.write_text(json.dumps(values))


def start(folder):
    Tokenizing(folder)
    Embedder(folder)


def assert_names(error, file, key):
    assert re.search(rf"\b{re.escape(file)}", str(error)), error  # not within another's name
    assert key.rpartition(".")[2] in str(error)


@pytest.mark.parametrize(("name", "file", "key", "value"), FAULTS, ids=str)
def test_a_fault_is_named_by_its_file_and_key(checkpoint, tmp_path, name, file, key, value):
    folder = altered(checkpoint(name), tmp_path / "m", without=["chat_template.jinja"])
    set_key(folder / file, key, value)
    with pytest.raises(SetupError) as raised:
        start(folder)
    assert_names(raised.value, file, key)


@pytest.mark.parametrize(
    ("name", "file", "key"),
    [
        ("qwen3_vl", "video_preprocessor_config.json", "fps"),
        ("qwen3_vl", NESTED, "video_processor.fps"),
        ("qwen2_5_vl", "preprocessor_config.json", "temporal_patch_size"),
    ],
)
def test_a_fault_in_the_video_settings_is_named_too(checkpoint, tmp_path, name, file, key):
    folder = altered(checkpoint(name), tmp_path / "m")
    set_key(folder / file, key, "x")
    with pytest.raises(SetupError) as raised:
        load_video_family(open_model(folder).checkpoint, {})
    assert_names(raised.value, file, key)


def test_a_bad_image_option_is_not_blamed_on_a_file(tiny):
    with pytest.raises(SetupError, match=r"^image option: longest_edge: "):
        open_model(tiny, longest_edge=97)
