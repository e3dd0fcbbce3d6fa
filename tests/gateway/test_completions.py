"""The routes of plain text: /v1/completions, /tokenize and /detokenize."""

import asyncio

import openai
import pytest
import torch

from tests.support.pictures import png
from tests.support.services import eventually
from tests.support.stand_in import error
from tests.support.vllm import user

# The openai package warns of the completions API itself.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

ROUTE = "/v1/completions"
in_module_loop = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture
def tokenizer(reference):
    return reference.processor.tokenizer


@pytest.mark.parametrize("stream", [False, True])
def test_the_local_backend_continues_each_prompt_as_transformers_does(
    local, reference, tokenizer, stream
):
    prompts = ["Once upon", "Twice"]
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = local.openai.completions.create(model="any", prompt=prompts, echo=True, **options)
    chunks = list(reply) if stream else [reply]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    total_tokens = 0
    for index, prompt in enumerate(prompts):
        ids = torch.tensor([tokenizer.encode(prompt)])
        (output,) = reference.model.generate(input_ids=ids, max_new_tokens=16, do_sample=False)
        answer = tokenizer.decode(output[ids.shape[1] :], skip_special_tokens=True)
        assert "".join(c.text for c in choices if c.index == index) == prompt + answer
        total_tokens += len(output)
    assert chunks[-1].usage.total_tokens == total_tokens


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": ""}, "prompt: .*empty"),
        ({"prompt": [1, "a"]}, "prompt: .*token IDs"),
        ({"prompt": ["a"] * 1025}, "prompt: .*limit of 1024"),
        ({"prompt": [10**6]}, "outside the vocabulary"),
        ({"prompt": "<image>"}, "1 <image> placeholder.* for 0 image"),
        ({"suffix": "a"}, "suffix: "),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 2}, "n: "),
        ({"logprobs": 0}, "logprobs: "),
    ],
)
def test_what_cannot_be_honoured_is_named(local, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        local.openai.completions.create(model="any", prompt="Hi", extra_body=fields)


@in_module_loop
@pytest.mark.parametrize("stream", [False, True])
async def test_a_batch_larger_than_the_limit_on_generations_is_answered(before_vllm, stream):
    before_vllm.server.answer = lambda request: [str(request["token_ids"])]
    before_vllm.server.usage_details = {"prompt_tokens_details": {"cached_tokens": 1}}
    prompts = [[20 + index] for index in range(9)]
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = await before_vllm.openai.completions.create(model="served", prompt=prompts, **options)
    chunks = [chunk async for chunk in reply] if stream else [reply]
    texts = [(c.index, c.text) for chunk in chunks for c in chunk.choices if c.text]
    assert sorted(texts) == list(enumerate(map(str, prompts)))
    usage = chunks[-1].usage
    assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (9, 9)


@in_module_loop
async def test_a_prompt_that_has_begun_is_not_answered_twice(before_vllm):
    server = before_vllm.server
    server.answer = lambda request: ["An", error(429, "Busy.")]
    before = len(server.generated)
    response = await before_vllm.http.post(ROUTE, json={"prompt": [[20], [21]], "stream": True})
    assert "Busy." in response.text
    prompts = [request["token_ids"][0] for request in server.generated[before:]]
    assert len(prompts) == len(set(prompts))


@pytest.mark.parametrize("add_special_tokens", [False, True])
def test_a_text_becomes_the_tokenizers_ids_and_comes_back(local, tokenizer, add_special_tokens):
    prompt = "A <image> é東<end_of_utterance>"
    body = {"prompt": prompt, "add_special_tokens": add_special_tokens, "return_token_strs": True}
    ids = tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
    assert local.http.post("/tokenize", json=body).json() == {
        "count": len(ids),
        "max_model_len": 2048,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    decoded = local.http.post("/detokenize", json={"tokens": ids})
    assert decoded.json() == {"prompt": tokenizer.decode(ids)}


def test_a_chat_is_tokenized_with_its_images_even_past_the_context(local, reference):
    images = [png(90, 90)] * 12
    reply = local.http.post("/tokenize", json={"messages": [user(*images, "What?")]}).json()
    assert reply["tokens"] == reference.token_ids("What?", images)
    assert reply["count"] > reply["max_model_len"]


@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("/tokenize", {}, "messages: "),
        ("/tokenize", {"messages": [user("Hi")], "chat_template": "a"}, "chat_template: "),
        ("/detokenize", {"tokens": [-1]}, "tokens.0: "),
        ("/detokenize", {"tokens": [2**40]}, "outside the vocabulary"),
    ],
)
def test_a_wrong_request_for_tokens_is_named(local, route, body, named):
    response = local.http.post(route, json=body)
    assert (response.status_code, named in response.json()["error"]["message"]) == (400, True)


@in_module_loop
async def test_a_batch_leaves_room_for_other_requests(before_vllm):
    server = before_vllm.server
    finish = asyncio.Event()
    server.answer = lambda request: [finish, "Late"] if request["token_ids"] == [20] else ["Soon"]
    before = len(server.generated)
    batch = asyncio.create_task(before_vllm.http.post(ROUTE, json={"prompt": [[20]] * 9}))
    await eventually(lambda: len(server.generated) >= before + 2)
    other = await before_vllm.http.post(ROUTE, json={"prompt": [21]})
    finish.set()
    assert (other.status_code, (await batch).status_code) == (200, 200)


@in_module_loop
async def test_a_batch_with_a_prompt_that_is_too_long_is_refused_before_its_stream(before_vllm):
    body = {"prompt": [[20]] * 9 + [[20] * 2048], "stream": True}
    response = await before_vllm.http.post(ROUTE, json=body)
    assert (response.status_code, "prompt 10 " in response.text) == (400, True)


@in_module_loop
@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"truncate_prompt_tokens": 2}, slice(-2, None)),
        ({"truncate_prompt_tokens": 2, "truncation_side": "right"}, slice(2)),
        ({"truncate_prompt_tokens": -1}, slice(-2047, None)),
    ],
)
async def test_a_prompt_is_truncated_if_asked(before_vllm, fields, kept):
    prompt = [20 + index % 7 for index in range(3000)]
    assert await before_vllm.prompt_of(ROUTE, {"prompt": prompt} | fields) == prompt[kept]


@in_module_loop
async def test_a_chats_limit_is_no_field_of_a_completion(before_vllm):
    await before_vllm.prompt_of(ROUTE, {"prompt": "Hi", "max_completion_tokens": "many"})
