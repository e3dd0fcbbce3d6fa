"""Phi-3 vision on vLLM, against transformers' Phi-3 on the embeddings of Microsoft's code.

vLLM's own chat route cannot judge: it needs Microsoft's processor, which is remote code.
"""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import needs
from tests.support.checkpoints import TINY, altered, phi3_config, randomise
from tests.support.vllm import NEAR_TIE, user, with_connector

pytestmark = pytest.mark.vllm

STORED = TINY / "phi3v"
EXPECTED = load_file(STORED / "expected.safetensors")
WIDE, TALL = ((STORED / f"{name}.png").read_bytes() for name in ("wide", "tall"))
# Neither vLLM nor transformers has a config class for this model, so a checkpoint brings its own.
CONFIG_CODE = """\
from transformers import Phi3Config


class Phi3VConfig(Phi3Config):
    model_type = "phi3_v"
"""
# At start-up, vLLM asks the checkpoint's processor for its largest image. No request reaches it.
PROCESSOR_CODE = """\
import torch
from transformers import BatchFeature, ProcessorMixin


class Phi3VProcessor(ProcessorMixin):
    img_tokens = ["<|image_1|>"]

    def __init__(self, tokenizer, **_):
        super().__init__(tokenizer)

    def calc_num_image_tokens_from_image_size(self, width, height):
        return 781

    def __call__(self, text="", images=(), **_):
        inputs = dict(self.tokenizer(text, return_tensors="pt"))
        inputs["pixel_values"] = torch.zeros(len(images), 5, 3, 336, 336)
        inputs["image_sizes"] = torch.tensor([[1344, 336]] * len(images))
        return BatchFeature(inputs)
"""


def widen_heads(config):
    config["head_dim"] = 32  # the least that vLLM's kernels take
    config["rope_scaling"] = None  # its factors are for the stored, narrow heads
    config["auto_map"] = {"AutoConfig": "configuration_phi3_v.Phi3VConfig"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The stored vision side and text table, the real vocabulary, and a random language model."""
    real = needs.third_party("families/data/phi-3.5-vision-instruct")
    folder = tmp_path_factory.mktemp("phi3v") / "model"
    altered(STORED, folder, without=["expected*", "*.png"], config=widen_heads)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real / name, folder)
    (folder / "configuration_phi3_v.py").write_text(CONFIG_CODE)
    (folder / "processing_phi3_v.py").write_text(PROCESSOR_CODE)
    shutil.copyfile(real / "preprocessor_config.json", folder / "preprocessor_config.json")
    tensors = randomise(transformers.Phi3ForCausalLM(phi3_config(folder)), 0).state_dict()
    save_file(tensors | load_file(STORED / "model.safetensors"), folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(model, plugin, redis):
    flags = ["--trust-remote-code", "--max-model-len", "4096"]
    flags += ["--enable-mm-embeds", "--limit-mm-per-prompt", json.dumps({"image": 0})]
    with with_connector(model, plugin, redis, *flags, pillow=False) as server:
        yield server


@torch.inference_mode()
def greedy_steps(folder, count):
    """Each token with its log-probability, from a full pass over the embeddings."""
    config = phi3_config(folder)
    model = transformers.Phi3ForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    inputs, ids, logprobs = EXPECTED["prompt.inputs_embeds"], [], []
    for _ in range(count):
        logits = model(inputs_embeds=inputs[None], logits_to_keep=1).logits[0, 0]
        logprob, token = logits.log_softmax(0).max(0)
        ids.append(int(token))
        logprobs.append(float(logprob))
        inputs = torch.cat([inputs, model.get_input_embeddings().weight[ids[-1:]]])
    return ids, logprobs


async def test_two_images_of_different_shapes(in_front, server, model, transport):
    both = await in_front(server, model, transport)
    body = {"messages": [user(WIDE, TALL, "Compare them.")], "temperature": 0, "max_tokens": 8}
    reply = await both.ours(body | {"logprobs": True, "return_token_ids": True})
    prompt = EXPECTED["prompt.input_ids"]
    assert reply["prompt_token_ids"] == torch.where(prompt < 0, 32044, prompt).tolist()

    (choice,) = reply["choices"]
    ids, logprobs = greedy_steps(model, 8)
    assert choice["token_ids"] == ids
    ours = [step["logprob"] for step in choice["logprobs"]["content"]]
    assert ours == pytest.approx(logprobs, abs=NEAR_TIE)
