"""How the local backend loads and runs a checkpoint's language model."""

import re

import pytest
import torch
import transformers

from mmstitch import Sampling
from mmstitch.errors import SetupError
from mmstitch_gateway.backends.local.backend import LocalBackend
from tests.support.checkpoints import altered, as_released, with_tensors
from tests.support.pictures import png
from tests.support.reference import Reference
from tests.support.services import open_model

IMAGE_SIDE = re.compile(r"vision|visual|projector|connector")


def loaded_tensors(folder):
    return LocalBackend(open_model(folder), "float32")._model.state_dict()


@pytest.mark.parametrize("name", ["idefics3", "mistral3", "granite", "gemma3", "qwen3_vl_moe"])
def test_it_holds_transformers_tensors_less_the_tower_and_projector(checkpoint, name, caplog):
    whole = transformers.AutoModelForImageTextToText.from_pretrained(checkpoint(name)).state_dict()
    expected = {key: tensor for key, tensor in whole.items() if not IMAGE_SIDE.search(key)}
    assert len(expected) < len(whole)

    library = transformers.logging.get_logger()
    library.addHandler(caplog.handler)
    try:
        torch.testing.assert_close(loaded_tensors(checkpoint(name)), expected, rtol=0, atol=0)
    finally:
        library.removeHandler(caplog.handler)
    assert "UNEXPECTED" not in caplog.text


def test_it_needs_no_tensor_of_the_tower_and_every_one_of_the_language_model(checkpoint, tmp_path):
    def without(pattern):
        def remove(tensors):
            for key in list(filter(re.compile(pattern).search, tensors)):
                del tensors[key]

        return remove

    source = as_released(checkpoint("gemma3"), tmp_path / "released")
    text_only = with_tensors(source, tmp_path / "text", without(IMAGE_SIDE))
    torch.testing.assert_close(loaded_tensors(text_only), loaded_tensors(source), rtol=0, atol=0)
    with pytest.raises(SetupError, match=r"has no tensor .*layers\.1\.mlp\.up_proj"):
        loaded_tensors(with_tensors(source, tmp_path / "cut", without(r"1\.mlp\.up_proj")))


@pytest.mark.parametrize("saved_in", ["config", "generation_config"])
async def test_the_prompt_is_read_once_though_the_checkpoint_turns_the_kv_cache_off(
    tiny, tmp_path, services, saved_in
):
    def turn_off(values):
        values["use_cache"] = False

    without = ["generation_config.json"] if saved_in == "config" else []
    folder = altered(tiny, tmp_path / "m", without, **{saved_in: turn_off})
    image = png(50, 30)
    expected, _ = Reference(folder).greedy("What?", [image], 6)
    client = (await services.gateway(folder)).client

    lengths = []

    def record(module, inputs):
        if isinstance(module, transformers.models.llama.modeling_llama.LlamaRotaryEmbedding):
            lengths.append(inputs[0].shape[1])

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        answer = await client.generate("What?", [image], Sampling(6, temperature=0))
    assert answer.token_ids == expected
    assert lengths[1:] == [1] * 5
