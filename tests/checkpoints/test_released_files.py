"""Released models' own configs and chat templates, read in place. transformers judges."""

import json
import shutil

import pytest
import transformers

from mmstitch import Chat, ImagePart, Message, Size, ToolCall
from tests.support import needs
from tests.support.checkpoints import altered
from tests.support.pictures import picture, png
from tests.support.real_sizes import RandomTensors, vision_shapes
from tests.support.reference import FLOAT32_PARITY, Reference
from tests.support.services import Tokenizing, open_model
from tests.support.towers import Ours, Theirs, error

TEMPLATES = {
    "qwen2.5-vl": "qwen2_5_vl",
    "qwen3-vl-8b-instruct": "qwen3_vl",
    "qwen3.5-27b": "qwen3_5",
    "llava-v1.6-mistral-7b-hf": "llava_next",
}
QWEN3 = ["qwen3-vl-8b-instruct", "qwen3.5-27b"]
IMAGES = [png(50, 30), png(20, 60)]
TURNS = [
    Message("system", "Be brief."),
    Message("user", ["What is this?", ImagePart(0)]),
    Message("assistant", "A house.", reasoning="It has a roof."),
    Message("user", [ImagePart(1), "And ", "this?"]),
]
CALLS = [
    Message("assistant", "Closer.", [ToolCall("call00001", "zoom", {"by": 2, "at": "the café"})]),
    Message("tool", "A door.", tool_call_id="call00001"),
]
ZOOM = {"type": "function", "function": {"name": "zoom", "parameters": {"type": "object"}}}


def with_template(checkpoint, real, folder):
    template = needs.third_party(f"families/data/{real}/chat_template.jinja")
    altered(checkpoint(TEMPLATES[real]), folder)
    shutil.copyfile(template, folder / "chat_template.jinja")
    return folder


@pytest.mark.parametrize("real", TEMPLATES)
def test_a_released_template_gives_transformers_ids(checkpoint, tmp_path, real):
    folder = with_template(checkpoint, real, tmp_path / "m")
    tokenize, reference = Tokenizing(folder), Reference(folder)
    # The tiny Qwen3.5 vocabulary splits text otherwise once transformers has rebuilt it.
    tokenizer_file = str(folder / "tokenizer.json")
    as_saved = transformers.PreTrainedTokenizerFast(tokenizer_file=tokenizer_file)
    backend = reference.processor.tokenizer.backend_tokenizer
    backend.pre_tokenizer = as_saved.backend_tokenizer.pre_tokenizer

    chats = [Chat(TURNS), Chat(TURNS[1:], add_generation_prompt=False)]
    if real in QWEN3:
        arguments = {"enable_thinking": False, "add_vision_id": True}
        chats += [Chat(TURNS + CALLS, tools=[ZOOM]), Chat(TURNS, template_arguments=arguments)]
    for chat in chats:
        assert tokenize(chat, IMAGES).token_ids == reference.token_ids(chat, IMAGES), chat


def with_config(real, folder):
    """The real config.json. The image processor's config is made from its tower's patches."""
    shutil.copyfile(needs.third_party(f"families/data/{real}/config.json"), folder / "config.json")
    size = {"shortest_edge": 256**2, "longest_edge": 4096**2}
    processor = transformers.Qwen2VLImageProcessorPil(size=size, patch_size=16)
    processor.save_pretrained(folder)
    return processor


@pytest.mark.parametrize("real", QWEN3)
def test_a_released_config_gives_transformers_sizes(tmp_path, real):
    processor = with_config(real, tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    family = open_model(tmp_path).family
    levels = 1 + len(getattr(config.vision_config, "deepstack_visual_indexes", ()))
    assert family.embedding_width == config.vision_config.out_hidden_size * levels
    assert family.context_length == config.text_config.max_position_embeddings
    assert family.placeholder.token_id == config.image_token_id
    ((_, *patches),) = processor([picture(300, 130)])["image_grid_thw"].tolist()
    assert list(family.geometry.layout(Size(300, 130)).grids["patches"]) == patches


@pytest.mark.real_sizes
@pytest.mark.parametrize("real", QWEN3)
def test_a_released_config_gives_transformers_rows(tmp_path, real):
    with_config(real, tmp_path)
    tensors, files = RandomTensors(vision_shapes(tmp_path)), [png(300, 130)]
    rows = Ours(tmp_path, tensors, "float32")(files)

    config = json.loads((tmp_path / "config.json").read_text())
    text = config["text_config"]  # transformers builds the language model too, so keep it small
    text["num_hidden_layers"] = 1
    text["layer_types"] = ["full_attention"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert error(rows, Theirs(tmp_path, tensors, "float32")(files)) < FLOAT32_PARITY
