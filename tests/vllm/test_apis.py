"""The openai and anthropic packages get from the gateway what they get from vLLM, on each route."""

import json
import re
import uuid
from contextlib import asynccontextmanager
from fnmatch import fnmatch
from pathlib import Path

import anthropic
import openai
import pytest

from mmstitch_gateway.backends.vllm.backend import VllmBackend
from tests.support.api_requests import (
    AGENTS_MESSAGES,
    AGENTS_RESPONSES,
    ANTHROPIC_TOOL,
    FUNCTION_TOOL,
    SCHEMA,
    TALL,
    WIDE,
    image_block,
    input_image,
    text,
    turn,
)
from tests.support.checkpoints import as_released
from tests.support.message_shapes import after_call
from tests.support.scripted import scripted
from tests.support.vllm import NEAR_TIE, user, with_connector

# The openai package warns of the completions API itself.
pytestmark = [pytest.mark.vllm, pytest.mark.filterwarnings("ignore:deprecated")]

STREAM = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
# Each reply has its own. They must be there, with any value.
UNIQUE = {"id", "item_id", "call_id", "created", "created_at", "signature", "sequence_number"}
# Ours alone; and vLLM's alone, as docs/api.md says.
ONE_SIDED = {"mmstitch", "system_fingerprint", "created_cache_tokens", "cache_write_tokens"}
ONE_SIDED |= {"reasoning_tokens", "completion_tokens_details"}


@pytest.fixture(scope="module", params=["scripted", "gemma3"])
def served(request, checkpoint, plugin, redis, tmp_path_factory):
    """One server has both parsers. The other has none, and a tokenizer that adds a BOS."""
    folder = tmp_path_factory.mktemp("served")
    flags = ["--enable-prompt-tokens-details"]
    if request.param == "scripted":
        model = scripted(folder)
        flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
        flags += ["--reasoning-parser", "qwen3"]
    else:
        model = as_released(checkpoint("gemma3"), folder / "gemma3")
    with with_connector(model, plugin, redis, *flags, pillow=request.param == "gemma3") as server:
        server.model = model
        yield server


def only(name):
    return pytest.mark.parametrize("served", [name], indirect=True)


@pytest.fixture
async def agree(in_front, served):
    """Makes one call of a client to both, and returns the reply or the events that they share."""
    gateway = (await in_front(served, served.model, "connector")).gateway

    async def ask(url, package, method, fields, extra):
        async with client_of(package, url) as target:
            for name in method.split("."):
                target = getattr(target, name)
            reply = await target(model=str(served.model), **fields, extra_body=extra)
            if fields.get("stream"):
                return merged([comparable(event.to_dict(warnings=False)) async for event in reply])
            return comparable(reply.to_dict(warnings=False))

    async def agree(package, method, extra=(), **fields):
        extra = {"cache_salt": uuid.uuid4().hex, **dict(extra)}
        theirs = await ask(served.url, package, method, fields, extra)
        ours = await ask(gateway.url, package, method, fields, extra)
        assert leaves(ours) == {path: near(leaf) for path, leaf in leaves(theirs).items()}
        return ours

    agree.gateway = gateway
    return agree


@asynccontextmanager
async def client_of(package, url):
    if package is openai:
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
    else:
        client = anthropic.AsyncAnthropic(base_url=url, api_key="unused", max_retries=0)
    async with client:
        yield client


def comparable(value):
    """Without nulls and empty lists, which a client cannot tell from what is left out."""
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if not isinstance(value, dict):
        return value
    value = dict(value)
    if "cache_creation_input_tokens" in value:  # we count these as ordinary input
        value["input_tokens"] += value.pop("cache_creation_input_tokens") or 0
    return {
        name: name in UNIQUE or comparable(inner)
        for name, inner in value.items()
        if inner not in (None, []) and name not in ONE_SIDED
    }


def leaves(value, path=""):
    """Each number and string by its path, so that a failure shows where two replies differ."""
    if not isinstance(value, dict | list):
        return {path: value}
    inner = value.items() if isinstance(value, dict) else enumerate(value)
    return {at: leaf for key, item in inner for at, leaf in leaves(item, f"{path}/{key}").items()}


def near(leaf):
    return pytest.approx(leaf, abs=NEAR_TIE) if isinstance(leaf, float) else leaf


def merged(events):
    """A stream with each run of deltas as one, because timing decides where they are cut."""
    if "choices" in events[0] or events[0].get("object") == "text_completion":
        return merged_chunks(events)
    result = []
    for event in events:
        is_delta = event["type"].endswith(".delta") or event["type"] == "content_block_delta"
        if is_delta and kind(event) == kind(result[-1]):
            add(result[-1], event)
        else:
            result.append(event)
    return result


def kind(event):
    delta = event.get("delta")
    return event["type"], delta.get("type") if isinstance(delta, dict) else None


def merged_chunks(chunks):
    reply, choices = {}, {}
    for chunk in chunks:
        for choice in chunk.pop("choices", ()):
            add(choices.setdefault(choice["index"], {}), choice)
        reply |= chunk
    return reply | {"choices": [choice for _, choice in sorted(choices.items())]}


def add(total, delta):
    for name, value in delta.items():
        if name == "tool_calls":
            for call in value:
                add(total.setdefault(name, {}).setdefault(call["index"], {}), call)
        elif isinstance(value, dict):
            add(total.setdefault(name, {}), value)
        elif isinstance(value, str | list) and name in total and name != "type":
            total[name] += value
        elif value != "":
            total[name] = value


def messages(agree, extra=(), **fields):
    extra = {"temperature": 0, **dict(extra)}
    return agree(anthropic, "messages.create", extra, **{"max_tokens": 16} | fields)


def respond(agree, extra=(), **fields):
    fields = {"temperature": 0, "max_output_tokens": 16} | fields
    return agree(openai, "responses.create", extra, **fields)


def complete(agree, prompt, extra=(), **fields):
    if fields.get("stream"):
        fields["stream_options"] = {"include_usage": True}
    return agree(openai, "completions.create", extra, prompt=prompt, **{"temperature": 0} | fields)


@only("scripted")  # for Gemma 3, vLLM counts the newlines around an image among its tokens
@STREAM
async def test_chat_with_images(agree, stream):
    options = {"stream_options": {"include_usage": True}} if stream else {}
    fields = {"messages": [user(WIDE, "Compare", TALL)], "temperature": 0, "max_tokens": 8}
    reply = await agree(openai, "chat.completions.create", stream=stream, **fields, **options)
    assert reply["usage"]["prompt_tokens_details"]["multimodal_tokens"]["image"] > 0


@only("scripted")
@STREAM
async def test_chat_with_tools(agree, stream):
    tools = [{"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}]
    history = after_call('{"a": 1}')
    history[-1]["content"] = [text("One."), text("Two.")]
    fields = {"messages": [*history, user(WIDE)], "tools": tools, "temperature": 0}
    reply = await agree(openai, "chat.completions.create", stream=stream, **fields)
    assert reply["choices"][0]["finish_reason"] == "tool_calls"


@only("scripted")
async def test_a_message_counts_only_the_keys_of_its_role(agree):
    stray = user("Hi") | {"reasoning": "No.", "tool_call_id": "1"}
    twice = {"role": "assistant", "content": "So.", "reasoning": "New.", "reasoning_content": "Old"}
    fields = {"messages": [stray, twice, user("And?")], "temperature": 0, "max_tokens": 8}
    await agree(openai, "chat.completions.create", {"truncate_prompt_tokens": -1}, **fields)


@STREAM
async def test_logprobs_of_given_tokens(agree, stream):
    wanted = {"logprob_token_ids": [50, 51], "allowed_token_ids": [50, 52, 53]}
    await complete(agree, "Once", wanted, logprobs=1, max_tokens=4, stream=stream)
    fields = {"messages": [user("Hi")], "temperature": 0, "max_tokens": 4, "logprobs": True}
    extra = wanted | NO_THINKING
    reply = await agree(openai, "chat.completions.create", extra, **fields, stream=stream)
    assert len(reply["choices"][0]["logprobs"]["content"]) == 4


@STREAM
async def test_messages_with_images(agree, stream):
    asked = [turn("user", image_block(WIDE), text("Compare"), image_block(TALL))]
    await messages(agree, messages=asked, system="Be brief.", stream=stream)
    later = [*asked, {"role": "system", "content": "Now."}, turn("user", text("And?"))]
    await messages(agree, messages=later, thinking={"type": "disabled"}, stream=stream)


@only("scripted")
@STREAM
async def test_messages_with_thinking_text_and_a_tool_call(agree, stream):
    reply = await messages(agree, **AGENTS_MESSAGES, stream=stream, max_tokens=40)
    if stream:
        blocks = [event["content_block"] for event in reply if "content_block" in event]
    else:
        blocks = reply["content"]
    assert [block["type"] for block in blocks] == ["thinking", "text", "tool_use"]


@only("scripted")
@STREAM
@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": {"type": "none"}},
        {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        {"tool_choice": {"type": "any"}, "thinking": {"type": "disabled"}},
        {"tool_choice": {"type": "tool", "name": "paint"}, "thinking": {"type": "disabled"}},
        {"stop_sequences": ["paint it"]},
        {"max_tokens": 3},
        {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 1025},
        {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}},
    ],
    ids=json.dumps,
)
async def test_messages_with_each_way_to_steer_them(agree, fields, stream):
    asked = {"messages": [turn("user", image_block(WIDE))], "tools": [ANTHROPIC_TOOL]}
    await messages(agree, **asked, **{"max_tokens": 120} | fields, stream=stream)


@only("gemma3")
@STREAM
async def test_messages_and_responses_in_a_json_schema(agree, stream):
    wanted = {"type": "json_schema", "schema": SCHEMA}
    asked = [{"role": "user", "content": "Which?"}]
    await messages(agree, messages=asked, output_config={"format": wanted}, stream=stream)
    await respond(agree, input=asked, text={"format": wanted | {"name": "a"}}, stream=stream)


@only("scripted")
async def test_count_tokens(agree):
    for thinking in ("adaptive", "disabled"):
        fields = AGENTS_MESSAGES | {"thinking": {"type": thinking}}
        assert (await agree(anthropic, "messages.count_tokens", **fields))["input_tokens"] > 0


@only("scripted")
async def test_an_agents_history_gives_vllms_prompt_token_for_token(agree, served, monkeypatch):
    prompts, generate = [], VllmBackend.generate

    def spy(self, request):
        prompts.append(list(request.tokenized.token_ids))
        return generate(self, request)

    monkeypatch.setattr(VllmBackend, "generate", spy)
    unfinished = turn("assistant", text("It is", "output_text"))
    unfinished |= {"type": "message", "status": "incomplete"}
    for route, fields in [
        ("/v1/messages", AGENTS_MESSAGES | {"max_tokens": 1}),
        ("/v1/responses", AGENTS_RESPONSES | {"reasoning": {"effort": "low"}}),
        ("/v1/responses", {"input": [*AGENTS_RESPONSES["input"], unfinished]}),
    ]:
        body = {"model": str(served.model), "max_output_tokens": 1, **fields}
        ours = await agree.gateway.http.post(route, json=body)
        theirs = served.http.post(f"{route}/render", json=body)
        assert (ours.status_code, theirs.status_code) == (200, 200), (ours.text, theirs.text)
        assert prompts[-1] == theirs.json()["token_ids"]


@STREAM
async def test_responses_with_images(agree, stream):
    asked = [turn("user", input_image(WIDE), text("Compare", "input_text"), input_image(TALL))]
    await respond(agree, input=asked, instructions="Be brief.", metadata={"a": "b"}, stream=stream)
    sampled = {"temperature": 0.5, "top_p": 0.9, "truncation": "auto", "store": True}
    await respond(agree, {"seed": 1, **NO_THINKING}, input="Hi", stream=stream, **sampled)


@only("gemma3")
@STREAM
async def test_responses_with_logprobs(agree, stream):
    asked = [turn("user", input_image(WIDE))]
    wanted = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    choice = {"structured_outputs": {"regex": "[a-z]{60}"}}  # each token is a whole character
    reply = await respond(agree, choice, input=asked, stream=stream, **wanted)
    response = reply[-1]["response"] if stream else reply
    assert len(response["output"][0]["content"][0]["logprobs"]) == 16


@only("scripted")
@STREAM
async def test_responses_with_reasoning_text_and_a_tool_call(agree, stream):
    reply = await respond(agree, **AGENTS_RESPONSES, stream=stream, max_output_tokens=40)
    output = (reply[-1]["response"] if stream else reply)["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call"]


@only("scripted")
@STREAM
@pytest.mark.parametrize(
    "fields",
    [
        {"tool_choice": "none"},
        {"parallel_tool_calls": False},
        {"tool_choice": "required", "reasoning": {"effort": "none"}},
        {"tools": [{"type": "custom", "name": "paint"}]},
        {
            "tools": [
                {"type": "namespace", "name": "art", "description": "", "tools": [FUNCTION_TOOL]}
            ],
            "tool_choice": {"type": "function", "name": "paint"},
            "reasoning": {"effort": "none"},
        },
        {"extra": {"include_reasoning": False}},
        {"max_output_tokens": 3},
    ],
    ids=["none", "one call", "required", "custom", "namespace", "no reasoning", "cut off"],
)
async def test_responses_with_each_way_to_steer_them(agree, fields, stream):
    asked = {"input": [turn("user", input_image(WIDE))], "tools": [FUNCTION_TOOL]}
    await respond(agree, **asked | {"max_output_tokens": 120} | fields, stream=stream)


@only("gemma3")
@STREAM
async def test_responses_take_tools_on_a_server_without_a_parser(agree, stream):
    await respond(agree, input="Paint it.", tools=[FUNCTION_TOOL], stream=stream)


@only("gemma3")
async def test_cached_tokens_are_counted_on_every_api(agree):
    long = "Tell me more. " * 60
    for call, cached in [
        (
            lambda salt: messages(agree, salt, messages=[turn("user", text(long))]),
            lambda usage: usage["cache_read_input_tokens"],
        ),
        (
            lambda salt: respond(agree, salt, input=long),
            lambda usage: usage["input_tokens_details"]["cached_tokens"],
        ),
        (
            lambda salt: complete(agree, long, salt),
            lambda usage: usage["prompt_tokens_details"]["cached_tokens"],
        ),
    ]:
        salt = {"cache_salt": uuid.uuid4().hex}
        first, second = [cached((await call(salt))["usage"]) for _ in range(2)]
        assert first == 0 < second


@STREAM
async def test_completions(agree, stream):
    await complete(agree, "Once upon", stream=stream)
    await complete(agree, ["Once", "<bos>Twice"], {"return_token_ids": True}, stream=stream)
    await complete(agree, "Once", {"add_special_tokens": False}, echo=True, stream=stream)
    await complete(agree, [[20, 21], [22]], echo=True, stream=stream, max_tokens=3)
    await complete(agree, [20, 21], echo=True, stream=stream, max_tokens=0)
    sampled = {"temperature": 2, "seed": 1, "n": 2}
    for logprobs in (0, 2):
        await complete(agree, ["Once", "Twice"], logprobs=logprobs, stream=stream, **sampled)


async def test_completions_of_a_truncated_prompt(agree):
    for side in (None, "left", "right"):
        extra = {"truncate_prompt_tokens": 3, "truncation_side": side}
        await complete(agree, "Once upon a time", extra | {"return_token_ids": True}, max_tokens=2)
        await complete(agree, ["Once upon a time", "A"], extra, echo=True, max_tokens=2)
        await complete(agree, [20, 21, 22, 23], extra, echo=True, max_tokens=2)
    await complete(agree, [20, 21] * 2000, {"truncate_prompt_tokens": -1}, max_tokens=2)


@pytest.mark.parametrize("max_tokens", [0, 2])
async def test_completions_score_a_prompt(agree, max_tokens):
    reply = await complete(agree, "Once upon a time", echo=True, logprobs=1, max_tokens=max_tokens)
    assert reply["choices"][0]["logprobs"]["token_logprobs"][1] < 0


async def test_tokenize_and_detokenize(agree, served):
    async def both(route, body):
        ours = await agree.gateway.http.post(route, json=body)
        assert ours.json() == served.http.post(route, json=body).json()
        return ours.json()

    tools = [{"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}]
    for body in [
        {"prompt": "<bos>Hi <|image_pad|><start_of_image> é東"},
        {"prompt": " Hi", "add_special_tokens": False, "return_token_strs": True},
        {"messages": [user(WIDE, "Compare", TALL)], "return_token_strs": True},
        {"messages": [user("Hi")], "tools": tools, **NO_THINKING},
        {"messages": [user("Hi")], "add_generation_prompt": False},
        {"messages": [user(WIDE, "Hi")], "add_special_tokens": True},
    ]:
        await both("/detokenize", {"tokens": (await both("/tokenize", body))["tokens"]})


@only("gemma3")
async def test_what_vllm_refuses_is_refused_with_its_status(agree, served):
    asked = {"model": str(served.model), "max_tokens": 1, "messages": [turn("user", text("Hi"))]}
    for method, route, body in [
        ("POST", "/v1/responses", {"input": "Hi", "previous_response_id": "resp_1"}),
        ("POST", "/v1/responses", {"input": "Hi", "background": True}),
        ("POST", "/v1/responses", {"input": "Hi", "tool_choice": "required"}),
        ("POST", "/v1/responses", {"input": "Hi", "model": "nobody"}),
        ("GET", "/v1/responses/resp_1", None),
        ("POST", "/v1/responses/resp_1/cancel", None),
        ("POST", "/v1/messages", asked | {"model": "nobody"}),
        ("POST", "/v1/messages", asked | {"top_k": -5}),
        ("POST", "/v1/messages/count_tokens", asked | {"model": "nobody"}),
        ("POST", "/v1/completions", {"prompt": ""}),
        ("POST", "/v1/completions", {"prompt": "Hi", "presence_penalty": 9, "stream": True}),
        ("POST", "/tokenize", {"prompt": "Hi", "model": "nobody"}),
    ]:
        ours = await agree.gateway.http.request(method, route, json=body)
        theirs = served.http.request(method, route, json=body)
        assert ours.status_code == theirs.status_code >= 400, (route, body)
        assert ours.json().keys() == theirs.json().keys()


@only("gemma3")
def test_the_docs_table_has_each_of_the_servers_routes_and_fields(served):
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    table = page.partition("### Routes")[2].partition("###")[0]
    listed = {name.split()[-1] for name in re.findall("`(.+?)`", table)}
    spec = served.http.get("/openapi.json").json()
    routes = list(spec["paths"])
    assert "/v1/messages" in routes
    assert [route for route in routes if not any(fnmatch(route, name) for name in listed)] == []
    for request in (
        "ChatCompletionRequest",
        "CompletionRequest",
        "ResponsesRequest",
        "AnthropicMessagesRequest",
        "AnthropicCountTokensRequest",
        "TokenizeChatRequest",
        "TokenizeCompletionRequest",
        "DetokenizeRequest",
    ):
        schemas = spec["components"]["schemas"]
        fields = (schemas.get(request) or schemas[f"{request}-Input"])["properties"]
        assert fields.keys() - listed == set()
