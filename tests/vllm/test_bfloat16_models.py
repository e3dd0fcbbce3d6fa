"""What vLLM runs on a CPU only in bfloat16, where two towers' rounding shows in the answer."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import altered, glm, qwen, with_tensors
from tests.support.pictures import png
from tests.support.vllm import user, with_connector

pytestmark = pytest.mark.vllm

GROUP = 64
QUANTISED = {
    "gptq": {"quant_method": "gptq", "sym": True, "desc_act": False},
    "awq": {"quant_method": "awq", "zero_point": True, "modules_to_not_convert": ["visual"]},
}


def quantised(folder, method):
    """Qwen3-VL, with random four-bit layers in its language model."""

    def pack(tensors):
        seeded = torch.manual_seed(0)
        for name in [n for n in tensors if "language_model" in n and n.endswith("proj.weight")]:
            layer, (outputs, inputs) = name.removesuffix("weight"), tensors.pop(name).shape
            shape = (inputs // 8, outputs) if method == "gptq" else (inputs, outputs // 8)
            words = torch.randint(-(2**31), 2**31, shape, generator=seeded, dtype=torch.int32)
            tensors[layer + "qweight"] = words
            zeros = torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32)
            tensors[layer + "qzeros"] = zeros
            tensors[layer + "scales"] = torch.full((inputs // GROUP, outputs), 0.02).half()
            if method == "gptq":
                tensors[layer + "g_idx"] = torch.arange(inputs, dtype=torch.int32) // GROUP

    settings = {"quantization_config": QUANTISED[method] | {"bits": 4, "group_size": GROUP}}
    packed = with_tensors(qwen(folder / "plain", "qwen3_vl", 128), folder / "packed", pack)
    return altered(packed, folder / method, config=lambda config: config.update(settings))


def with_released_experts(source, folder):
    """The released files have the experts' inputs before their outputs."""

    def turn(tensors):
        tensors |= {n: t.mT.contiguous() for n, t in tensors.items() if ".experts." in n}

    return with_tensors(source, folder / "released", turn)


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_vl_moe", "glm4v_moe", *QUANTISED])
def served(request, checkpoint, plugin, redis, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("served")
    if name in QUANTISED:
        model = quantised(folder, name)
    elif name == "glm4v_moe":
        model = glm(folder, name)
    else:
        model = checkpoint(name)
    if name == "qwen3_vl_moe":
        model = with_released_experts(model, folder)
    flags = ("--dtype", "bfloat16")
    with with_connector(model, plugin, redis, *flags, pillow=False) as server:
        server.model = model
        yield server


async def test_the_first_tokens_odds_are_far_nearer_for_the_same_images_than_for_others(
    in_front, served, transport
):
    both = await in_front(served, served.model, transport)

    def body(seed):
        messages = [user(png(88, 40, seed), "Compare", png(32, 72, seed))]
        return {"messages": messages, "max_tokens": 1, "logprobs": True, "top_logprobs": 20}

    def odds(reply):
        best = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return {top["token"]: np.exp(top["logprob"]) for top in best}

    def distance(a, b):
        return sum(abs(a[token] - b.get(token, 0)) for token in sorted(a, key=a.get)[-8:])

    ours, same, other = map(odds, [await both.ours(body(0)), *map(both.theirs, map(body, (0, 1)))])
    assert 5 * distance(ours, same) < distance(ours, other)
