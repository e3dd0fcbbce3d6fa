"""Tiny random checkpoints, whose answers turn on every row, against vLLM's own chat route."""

import asyncio
import json

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from mmstitch import Sampling, errors
from tests.support.checkpoints import QWEN, altered, as_released, pixtral
from tests.support.message_shapes import SHAPES
from tests.support.pictures import png
from tests.support.vllm import Both, joined, said, user, with_connector

pytestmark = pytest.mark.vllm

# In whole Qwen cells. vLLM cannot resize with Pillow for those, so nothing may be resized.
WIDE, TALL = png(88, 40), png(32, 72)
SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 3, "repetition_penalty": 1.4}


def lora(folder):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    layer, seeded = (
        "base_model.model.language_model.model.layers.0.mlp.down_proj",
        torch.manual_seed(0),
    )
    shapes = {"lora_A": (8, 64), "lora_B": (32, 8)}
    tensors = {f"{layer}.{n}.weight": torch.randn(s, generator=seeded) for n, s in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture(scope="module", params=["granite", "pixtral", "mistral3", "gemma3", *QWEN[:3]])
def served(request, checkpoint, plugin, redis, tmp_path_factory):
    """Granite has sampling defaults, Pixtral a reasoning parser, and Mistral 3 an adapter."""
    name, folder, flags = request.param, tmp_path_factory.mktemp("served"), []
    model = checkpoint(name)
    if name == "granite":
        model = as_released(model, folder / "released")
        model = altered(model, folder / name, generation_config=lambda c: c.update(SAMPLING))
    elif name == "pixtral":
        model = pixtral(folder / name, added_tokens=["<think>", "</think>"])
        template = model / "chat_template.jinja"
        template.write_text("{% if tools %}{{ tools | tojson }}{% endif %}" + template.read_text())
        flags = ["--reasoning-parser", "deepseek_r1"]
    elif name == "gemma3":
        model = as_released(model, folder / name)
        flags = ["--trust-request-mm-kwargs"]
    elif name == "mistral3":
        # vLLM's projector has the released checkpoints' epsilon written into it.
        released = {"rms_norm_eps": 1e-5}
        model = altered(model, folder / name, config=lambda c: c["text_config"].update(released))
        flags = ["--enable-lora", "--lora-modules", f"tuned={lora(folder / 'tuned')}"]
    with with_connector(model, plugin, redis, *flags, pillow=name not in QWEN) as server:
        server.name, server.model = name, model
        yield server


@pytest.fixture
async def both(in_front, served, transport):
    return await in_front(served, served.model, transport)


def only(name):
    return pytest.mark.parametrize("served", [name], indirect=True)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_two_images_of_different_shapes(both, stream):
    await both.agree([user(WIDE, "Compare", TALL, "the two images.")], stream, max_tokens=16)


async def test_requests_with_images_of_different_shapes_share_a_batch(both):
    images = [png(16 + 8 * i, 72 - 8 * i, i) for i in range(8)]
    requests = [
        {"messages": [user(image, "What?")], "temperature": 0, "max_tokens": 4} for image in images
    ]
    replies = await asyncio.gather(*map(both.ours, requests))
    for body, ours in zip(requests, replies, strict=True):
        assert said(ours["choices"][0]) == said(both.theirs(body)["choices"][0])


@only("gemma3")
async def test_without_redis_the_rows_are_enclosed_for_the_connector(services, served):
    gateway = await services.gateway(served.model, backend="vllm", backend_url=[served.url])
    await Both(gateway, served).agree([user(TALL, "Compare", WIDE, TALL)])


@only("granite")
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_the_checkpoints_sampling_defaults_and_n(both, stream):
    messages = [user(WIDE, "What?")]
    sampled = await both.agree(messages, stream, temperature=None, seed=7, n=3, top_logprobs=0)
    plain = await both.agree(messages, temperature=1, top_k=-1, repetition_penalty=1, seed=7)
    answers = [choice["token_ids"] for choice in sampled["choices"] + plain["choices"]]
    assert len({tuple(answer) for answer in answers}) == 4


@only("granite")
async def test_vllms_refusals_reach_the_client(both):
    async def refusal(**fields):
        body = {"messages": [user(WIDE, "What?")], **fields}
        response = await both.gateway.http.post("/v1/chat/completions", json=body)
        return response.status_code, response.json()["error"]["message"]

    tools = [{"type": "function", "function": {"name": "f"}}]
    for fields, status, cause in [
        ({"model": "nobody"}, 404, "nobody"),
        ({"presence_penalty": 9, "stream": True}, 400, "presence_penalty"),
        ({"n": "many"}, 400, "valid integer"),
        ({"tools": tools}, 400, "--enable-auto-tool-choice"),
        ({"logit_bias": {"999999": 1}, "stream": True}, 400, "999999"),
    ]:
        code, message = await refusal(**fields)
        assert (code, cause in message) == (status, True), message
        assert "site-packages" not in message


@only("pixtral")
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_reasoning(both, stream):
    end = Tokenizer.from_file(str(both.server.model / "tokenizer.json")).token_to_id("</think>")
    # The bias makes it end its thinking soon, and the penalty keeps it from doing so again.
    fields = {"temperature": 1, "seed": 3, "logit_bias": {end: 5}, "presence_penalty": 2}
    fields |= {"messages": [user(WIDE, "What?")], "max_tokens": 24, "stream": stream}
    shown = said((await both.agree(**fields))["choices"][0])
    assert shown["reasoning"]
    assert shown["content"]
    fields |= {"include_reasoning": False, "return_token_ids": True}
    hidden = said((await both.ours(fields))["choices"][0])
    assert hidden == said(both.theirs(fields)["choices"][0])
    assert hidden == shown | {"reasoning": "", "token_ids": None}


@only("pixtral")
async def test_tools_in_the_prompt_and_special_tokens_in_the_answer(both):
    function = {"strict": True, "parameters": {"type": "object"}, "name": "f", "unknown": 1}
    tools = [{"function": function, "type": "function"}]
    await both.agree([user(WIDE, "What?")], tools=tools, tool_choice="none")
    await both.agree([user(WIDE, "What?")], logit_bias={1: 100}, ignore_eos=True)


@only("mistral3")
async def test_a_lora_adapter_is_chosen_by_its_name(both):
    messages = [user(WIDE, "What?")]
    base, tuned = await both.agree(messages), await both.agree(messages, model="tuned")
    ids = tuned["choices"][0]["token_ids"]
    assert (tuned["model"], ids != base["choices"][0]["token_ids"]) == ("tuned", True)
    listed = (await both.gateway.http.get("/v1/models")).json()["data"]
    assert [card["id"] for card in listed] == [str(both.server.model), "tuned"]
    generate, greedy = both.gateway.client.generate, Sampling(12, temperature=0)
    assert (await generate("What?", [WIDE], greedy, adapter="tuned")).token_ids == ids
    with pytest.raises(errors.UnknownModelError):
        await generate("What?", [WIDE], greedy, adapter="nobody")


async def test_messages_as_they_are_really_written_give_vllms_prompt(in_front, served):
    if served.name != "qwen3_vl":
        pytest.skip("one family's template will do")
    gateway = (await in_front(served, served.model, "inline")).gateway
    refused_by_vllm = set()
    for shape, (messages, _) in SHAPES.items():
        body = json.dumps({"messages": messages, "max_tokens": 1, "return_token_ids": True})
        request = {"content": body, "headers": {"Content-Type": "application/json"}}
        ours = joined(await gateway.http.post("/v1/chat/completions", **request))
        theirs = served.http.post("/v1/chat/completions", **request)
        if theirs.is_success:
            assert ours["prompt_token_ids"] == theirs.json()["prompt_token_ids"], shape
        else:
            refused_by_vllm.add(shape)
    assert len(refused_by_vllm) < len(SHAPES) / 2, refused_by_vllm


@only("gemma3")
async def test_a_requests_image_options_and_uuid_give_the_answer_of_vllms_own(
    in_front, served, transport
):
    """vLLM caches by our keys, so each choice follows another of the same image."""
    both = await in_front(served, served.model, transport, allow_request_image_options=True)
    named, alone = user(WIDE, "What?"), user(WIDE, "What?")
    named["content"][0]["uuid"] = "wide"
    alone["content"][0] |= {"uuid": "wide", "image_url": None}
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
    prompts = []
    for options in (None, crops, crops | {"pan_and_scan_max_num_crops": 1}):
        fields = {"mm_processor_kwargs": options}
        reply = await both.agree([user(WIDE, "What?")], **fields)
        prompts.append(reply["usage"]["prompt_tokens"])
        for message in (named, alone):
            body = {"messages": [message], "temperature": 0, "max_tokens": 12, **fields}
            (choice,) = (await both.ours(body | {"return_token_ids": True}))["choices"]
            assert said(choice) == said(reply["choices"][0])
    assert len(set(prompts)) == 3
