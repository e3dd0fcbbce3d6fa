"""Anthropic's Messages API. tests/vllm/test_apis.py compares it with a real vLLM's."""

import base64

import anthropic
import pytest

from mmstitch import Chat, ImagePart, Message, ToolCall
from tests.support.api_replies import call, named_events, parsed
from tests.support.api_requests import (
    AGENTS_MESSAGES,
    ANTHROPIC_TOOL,
    SCHEMA,
    TALL,
    WIDE,
    image_block,
    text,
    turn,
)
from tests.support.pictures import png, sha256
from tests.support.scripted import scripted
from tests.support.stand_in import error

ROUTE = "/v1/messages"
HI = {"model": "served", "max_tokens": 8, "messages": [{"role": "user", "content": "Hi"}]}
in_module_loop = pytest.mark.asyncio(loop_scope="module")


def ask(local, stream, *content, **fields):
    fields = {"model": "any", "max_tokens": 12, "messages": [turn("user", *content)], **fields}
    if not stream:
        return local.anthropic.messages.create(**fields)
    with local.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_the_local_backend_gives_the_references_answer(local, reference, stream):
    _, whole = reference.greedy("What?", [WIDE], 12)
    message = ask(local, stream, image_block(WIDE), text("What?"))
    assert ([block.text for block in message.content], message.stop_reason) == (
        [whole],
        "max_tokens",
    )
    prompt_tokens = len(reference.token_ids("What?", [WIDE]))
    assert (message.usage.input_tokens, message.usage.output_tokens) == (prompt_tokens, 12)

    stop = whole[4:7]
    stopped = ask(local, stream, image_block(WIDE), text("What?"), stop_sequences=["\0\0", stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)


def test_counting_tokens_encodes_nothing_and_the_hash_then_names_the_image(local, reference):
    image = png(90, 40, seed=301)
    asked = [turn("user", image_block(image), text("What?"))]
    count = local.anthropic.messages.count_tokens(model="any", messages=asked)
    assert count.input_tokens == len(reference.token_ids("What?", [image]))
    by_hash = {"type": "image", "source": {"type": "url", "url": f"sha256:{sha256(image)}"}}
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(local, False, by_hash)
    assert caught.value.body["error"]["sha256"] == [sha256(image)]
    reports = [ask(local, False, part).mmstitch["images"] for part in (image_block(image), by_hash)]
    assert [report["cache"] for (report,) in reports] == ["miss", "memory"]


def test_base64_is_not_counted_as_prompt_however_it_is_written(local):
    image = png(600, 600)
    wrapped = image_block(image)
    wrapped["source"]["data"] = base64.encodebytes(image).decode()
    assert len(image) > 3 * 2**17  # past the limit on a request without its images
    reports = ask(local, False, image_block(image), wrapped, max_tokens=1).mmstitch["images"]
    assert [report["sha256"] for report in reports] == [sha256(image)] * 2


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens: "),
        ({"top_k": 5}, "top_k: "),
        ({"stop_sequences": 5}, "stop_sequences"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking.budget_tokens: "),
        ({"output_config": {"format": {"schema": SCHEMA}}}, "output_config.format: "),
        ({"tools": [ANTHROPIC_TOOL], "tool_choice": {"type": "any"}}, "tool_choice: "),
        ({"tools": [{"type": "web_search_20250305", "name": "w"}]}, "tools.0.input_schema: "),
        ({"system": [image_block(WIDE)]}, "system.0.type: "),
        ({"messages": [turn("user", {"type": "document"})]}, "messages.0.content.0: .*document"),
        (
            {"messages": [turn("user", {"type": "tool_result", "content": [{"type": "file"}]})]},
            "messages.0.content.0.content.0: .*file",
        ),
        ({"messages": [turn("user", image_block(b"<html>"))]}, "image 1: .*not a JPEG"),
    ],
)
def test_what_cannot_be_honoured_is_named(local, fields, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        local.anthropic.messages.create(**HI, extra_body=fields)
    assert caught.value.body["error"]["type"] == "invalid_request_error"


@in_module_loop
async def test_an_agents_history_is_the_chat_that_vllm_makes_of_it(before_vllm, reference):
    def tool(name, parameters, description=None, **options):
        function = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function | options}

    calls = [ToolCall("", "paint", {"z": "é", "data": "data:text"}), ToolCall("", "paint", {})]
    expected = Chat(
        [
            Message("system", "Be brief."),
            Message("user", [ImagePart(0), "Paint it."]),
            Message("assistant", "Well.", calls, reasoning="Hm."),
            Message("tool", "No."),
            Message("tool", "One.\nTwo."),
            Message("user", [ImagePart(1)]),
            Message("user", "And?"),
            Message("system", "A reminder."),
            Message("user", [ImagePart(2)]),
        ],
        [
            tool("paint", SCHEMA, "Paints.", strict=False),
            tool("late", {"properties": {}, "type": "object"}),
            tool("new", {"type": "object"}),
        ],
    )
    ids = await before_vllm.prompt_of(ROUTE, HI | AGENTS_MESSAGES)
    assert ids == reference.token_ids(expected, [WIDE, TALL, WIDE])


@in_module_loop
async def test_tools_that_a_search_found_are_referred_to_in_a_tool_message_of_their_own(
    before_vllm, reference
):
    found = [{"type": "tool_reference", "tool_name": name} for name in ("read", "write")]
    result = {"type": "tool_result", "tool_use_id": "1", "content": [text("Found:"), *found]}
    body = HI | {"messages": [*HI["messages"], turn("user", result)]}
    # This template takes parts, and passes over those that it does not know.
    expected = [Message("user", "Hi"), Message("tool", "Found:"), Message("tool", "")]
    assert await before_vllm.prompt_of(ROUTE, body) == reference.token_ids(Chat(expected), [])


async def test_the_template_decides_on_later_system_turns_and_on_no_thinking(services, tmp_path):
    gateway = await services.gateway(scripted(tmp_path), backend="none")
    reminded = [*HI["messages"], {"role": "system", "content": "Two."}]
    body = {"system": "One.", "messages": reminded, "thinking": {"type": "disabled"}}
    counted = await gateway.http.post(f"{ROUTE}/count_tokens", json=body)
    arguments = {"reasoning_effort": "none", "enable_thinking": False}
    expected = Chat([Message("system", "One.Two."), Message("user", "Hi")], (), arguments)
    tokenized = await gateway.client.tokenize(expected)
    assert counted.json()["input_tokens"] == len(tokenized.token_ids)


@in_module_loop
async def test_a_stream_has_a_block_for_each_part_of_the_answer(before_vllm):
    server = before_vllm.server
    server.parse_context = {"tools": []}
    server.usage_details = {"prompt_tokens_details": {"cached_tokens": 3}}
    server.answer = lambda _: [
        parsed(reasoning="H"),
        parsed(reasoning="m", content="So"),
        call(0, '{"a"', call_id="first"),
        call(0, ": 1", name="f"),
        parsed(content="\n"),
        call(0, "}"),
        call(1, "{}", name="g", call_id="second"),
        parsed("tool_calls"),
    ]
    async with before_vllm.anthropic.messages.stream(**HI) as events:
        message = await events.get_final_message()
    thinking, *blocks = [block.model_dump(exclude_none=True) for block in message.content]
    assert (thinking["thinking"], bool(thinking["signature"])) == ("Hm", True)
    assert blocks == [
        text("So"),
        {"type": "tool_use", "id": "first", "name": "f", "input": {"a": 1}},
        text("\n"),
        {"type": "tool_use", "id": "second", "name": "g", "input": {}},
    ]
    usage = message.usage
    assert (message.stop_reason, usage.cache_read_input_tokens) == ("tool_use", 3)
    assert usage.input_tokens == len(server.generated[-1]["token_ids"]) - 3


@in_module_loop
@pytest.mark.parametrize(
    ("arguments", "ending", "stop_reason"),
    [
        ('{"a": 1}', ("stop", "END"), "tool_use"),
        ('{"a": ', ("stop", "END"), "stop_sequence"),
        ('{"a": ', ("length", None), "max_tokens"),
    ],
)
async def test_a_call_that_was_cut_short_is_not_to_be_run(
    before_vllm, arguments, ending, stop_reason
):
    before_vllm.server.parse_context = {"tools": []}
    calls = [{"id": "1", "function": {"name": "f", "arguments": arguments}}]
    before_vllm.server.answer = lambda _: [parsed(*ending, tool_calls=calls)]
    message = await before_vllm.anthropic.messages.create(**HI)
    assert (message.stop_reason, message.content[0].type) == (stop_reason, "tool_use")


@in_module_loop
async def test_a_failure_inside_a_stream_is_an_error_event(before_vllm):
    before_vllm.server.answer = lambda _: ["An", error(500, "It broke.")]
    *_, last = named_events(await before_vllm.http.post(ROUTE, json=HI | {"stream": True}))
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")
    assert "It broke." in last["error"]["message"]
