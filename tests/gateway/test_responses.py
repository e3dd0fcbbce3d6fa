"""OpenAI's Responses API. tests/vllm/test_apis.py compares it with a real vLLM's."""

import json

import openai
import pytest
from openai.types.responses import FunctionTool

from mmstitch import Chat, ImagePart, Message, ToolCall
from mmstitch_gateway.backends.vllm.backend import VllmBackend
from tests.support.api_replies import call, named_events, parsed
from tests.support.api_requests import (
    AGENTS_RESPONSES,
    FUNCTION_TOOL,
    TALL,
    WIDE,
    input_image,
    text,
    turn,
)
from tests.support.stand_in import error

ROUTE = "/v1/responses"
HI = {"role": "user", "content": "Hi"}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": {}}
in_module_loop = pytest.mark.asyncio(loop_scope="module")


@pytest.mark.parametrize("stream", [False, True])
def test_the_local_backend_gives_the_references_answer(local, reference, stream):
    asked = [turn("user", input_image(WIDE), text("What?", "input_text"))]
    response = local.openai.responses.create(
        model="any", input=asked, max_output_tokens=12, stream=stream
    )
    _, whole = reference.greedy("What?", [WIDE], 12)
    if stream:
        events = list(response)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(getattr(event, "delta", "") for event in events) == whole
        response = events[-1].response
    assert (response.output_text, response.status) == (whole, "incomplete")
    assert (response.temperature, response.max_output_tokens) == (0, 12)
    assert response.usage.total_tokens == len(reference.token_ids("What?", [WIDE])) + 12
    assert len(response.mmstitch["images"]) == 1


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"background": True}, "background: "),
        ({"conversation": "conv_1"}, "conversation: "),
        ({"max_output_tokens": 0}, "max_output_tokens: "),
        ({"include": ["message.output_text.logprobs"]}, "include: "),
        ({"text": {"format": {"type": "json_object"}}}, "text.format: "),
        ({"tools": [FUNCTION_TOOL], "tool_choice": "required"}, "tool_choice: "),
        ({"tool_choice": {"type": "function", "name": "f"}}, "0 tools are named 'f'"),
        ({"tools": [{"type": "custom", "name": "f", "format": {"type": "grammar"}}]}, "grammar"),
        ({"input": []}, "input: "),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input.0: .*item_reference"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "0.encrypted_content: "),
        ({"input": [turn("user", {"type": "input_file"})]}, "input.0.content.0: .*input_file"),
        ({"input": [turn("user", {"type": "input_image", "file_id": "1"})]}, "needs a url"),
        ({"input": [turn("assistant", input_image(WIDE))]}, "cannot hold an image"),
    ],
)
def test_what_cannot_be_honoured_is_named(local, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        local.openai.responses.create(model="any", input="Hi", extra_body=fields)


def test_no_response_is_stored(local):
    responses = local.openai.responses
    made = responses.create(model="any", input="Hi", max_output_tokens=1, store=True)
    for use in (
        responses.retrieve,
        responses.cancel,
        lambda name: responses.create(model="any", input="Hi", previous_response_id=name),
    ):
        with pytest.raises(openai.NotFoundError, match="no response is stored"):
            use(made.id)


@in_module_loop
async def test_an_agents_history_is_the_chat_that_vllm_makes_of_it(before_vllm, reference):
    ids = await before_vllm.prompt_of(ROUTE, AGENTS_RESPONSES)
    tools = before_vllm.server.rendered[-1]["tools"]
    assert [tool["function"]["name"] for tool in tools] == ["paint", "patch", "files__read"]
    calls = [("paint", {"z": 1}), ("files__read", {}), ("patch", {"input": "+ é"})]
    expected = [
        Message("system", "Be brief.\n\nBe kind."),
        Message("user", [ImagePart(0), "Paint it."]),
        Message("assistant", "Well.", [ToolCall("", *made) for made in calls], reasoning="Hm."),
        Message("tool", "No."),
        Message("tool", "One.\nTwo."),
        Message("tool", ["See:", ImagePart(1)]),
        Message("assistant", "Done.", reasoning="In short."),
        Message("assistant", "Really."),
        Message("user", "And?"),
    ]
    assert ids == reference.token_ids(Chat(expected, tools), [WIDE, TALL])


@in_module_loop
async def test_no_part_of_an_assistants_message_is_lost(before_vllm, reference):
    answer = turn("assistant", text("One.", "output_text"), text("Two.", "output_text"))
    ids = await before_vllm.prompt_of(ROUTE, {"input": [HI, answer, HI]})
    expected = [Message(**HI), Message("assistant", ["One.", "Two."]), Message(**HI)]
    assert ids == reference.token_ids(Chat(expected), [])


def function(name, description=None):
    return {"type": "function", "name": name, "description": description, "parameters": {}}


def namespace(*tools):
    return {"type": "namespace", "name": "files", "tools": list(tools)}


def sent_tools(server):
    return [tool["function"] for tool in server.rendered[-1].get("tools", ())]


@in_module_loop
async def test_tools_may_be_declared_among_the_items(before_vllm):
    declared = [namespace(function("read")), function("paint", "Old.")]
    added = [function("new"), function("paint", "New."), namespace(function("write"))]
    item = {"type": "additional_tools", "role": "developer", "tools": added}
    merged = [namespace(function("read"), function("write")), added[1], added[0]]
    expected = await before_vllm.prompt_of(ROUTE, {"input": [HI], "tools": merged})
    assert await before_vllm.prompt_of(ROUTE, {"input": [HI, item], "tools": declared}) == expected


@in_module_loop
@pytest.mark.parametrize(("version", "shown"), [("0.34.0", []), ("0.35.0", ["tool_search"])])
async def test_a_clients_tool_search_is_shown_as_on_that_vllm(
    before_vllm, monkeypatch, version, shown
):
    monkeypatch.setattr(VllmBackend, "engine_version", version)
    await before_vllm.prompt_of(ROUTE, {"input": "Hi", "tools": [SEARCH]})
    assert [tool["name"] for tool in sent_tools(before_vllm.server)] == shown
    await before_vllm.prompt_of(ROUTE, {"input": "Hi", "tools": [{"type": "tool_search"}]})
    assert sent_tools(before_vllm.server) == []


@in_module_loop
@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_that_a_search_loaded_is_shown_in_its_result_and_can_be_called(
    before_vllm, reference, monkeypatch, stream
):
    monkeypatch.setattr(VllmBackend, "engine_version", "0.35.0")
    server = before_vllm.server
    server.parse_context = {"tools": []}
    made = {"tool_search": '{"query": "b"}', "files__read": "{}"}
    calls = [
        {"index": index, "id": name, "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(made.items())
    ]
    server.answer = lambda _: [parsed("tool_calls", tool_calls=calls)]
    read = function("read", "Lit é.")
    history = [
        HI,
        {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "a"}},
        {"type": "tool_search_output", "call_id": "1", "tools": [namespace(read)]},
    ]
    reply = await before_vllm.openai.responses.create(
        model="served", input=history, tools=[SEARCH], stream=stream
    )
    response = [event async for event in reply][-1].response if stream else reply
    search, call_of_read = response.output
    assert (search.type, search.execution) == ("tool_search_call", "client")
    assert search.arguments == {"query": "b"}
    assert (call_of_read.namespace, call_of_read.name) == ("files", "read")

    assert [tool["name"] for tool in sent_tools(server)] == list(made)
    # vLLM prints a loaded tool as the openai package dumps it.
    loaded = FunctionTool(**read | {"name": "files__read"}).model_dump(exclude_none=True)
    expected = [
        Message(**HI),
        Message("assistant", "", [ToolCall("", "tool_search", {"query": "a"})]),
        Message("tool", json.dumps(loaded, ensure_ascii=False)),
    ]
    chat = Chat(expected, server.rendered[-1]["tools"][:1])
    assert server.generated[-1]["token_ids"] == reference.token_ids(chat, [])


@in_module_loop
async def test_a_stream_has_an_item_for_each_part_of_the_answer(before_vllm):
    server = before_vllm.server
    server.parse_context = {"tools": []}
    server.usage_details = {
        "prompt_tokens_details": {"cached_tokens": 3},
        "completion_tokens_details": {"reasoning_tokens": 1},
    }
    patch = json.dumps({"input": "a\n\U0001f600"})
    server.answer = lambda _: [
        parsed(reasoning="Hm", content="So"),
        call(0, "{}", name="files__read", call_id="first"),
        call(1, name="patch", call_id="second"),
        *[call(1, letter) for letter in patch],
        parsed("tool_calls"),
    ]
    async with before_vllm.openai.responses.stream(model="served", **AGENTS_RESPONSES) as stream:
        deltas = [
            event.delta async for event in stream if "custom_tool_call_input.delta" in event.type
        ]
        response = await stream.get_final_response()
    reasoning, message, read, patched = response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Hm", "So")
    assert (read.namespace, read.name, read.call_id, read.arguments) == (
        "files",
        "read",
        "first",
        "{}",
    )
    assert (patched.input, deltas) == ("a\n\U0001f600", ["a", "\n", "\U0001f600"])
    assert response.usage.input_tokens_details.cached_tokens == 3
    assert response.usage.output_tokens_details.reasoning_tokens == 1


@in_module_loop
@pytest.mark.parametrize(("version", "ending"), [("0.32.0", "completed"), ("0.33.0", "incomplete")])
async def test_an_answer_that_is_cut_off_ends_as_on_that_vllm(
    before_vllm, monkeypatch, version, ending
):
    monkeypatch.setattr(VllmBackend, "engine_version", version)
    before_vllm.server.answer = lambda _: [parsed("length", content="An")]
    *_, last = named_events(
        await before_vllm.http.post(ROUTE, json={"input": "Hi", "stream": True})
    )
    response = last["response"]
    assert (last["type"], response["output"][0]["status"]) == (f"response.{ending}", ending)
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


@in_module_loop
async def test_without_a_tool_parser_tools_are_shown_and_only_a_forced_call_is_refused(before_vllm):
    body = {"input": "Hi", "tools": [FUNCTION_TOOL]}
    expected = await before_vllm.prompt_of(ROUTE, body)
    before_vllm.server.has_tool_parser = False
    assert await before_vllm.prompt_of(ROUTE, body) == expected
    forced = await before_vllm.http.post(ROUTE, json=body | {"tool_choice": "required"})
    assert (forced.status_code, "--tool-call-parser" in forced.text) == (400, True)


@in_module_loop
async def test_a_failure_inside_a_stream_is_an_error_event(before_vllm):
    before_vllm.server.answer = lambda _: ["An", error(500, "It broke.")]
    body = {"model": "served", "input": "Hi", "stream": True}
    *others, last = named_events(await before_vllm.http.post(ROUTE, json=body))
    assert (last["type"], last["code"]) == ("error", "backend_failed")
    assert last["sequence_number"] == len(others)
    with pytest.raises(openai.APIError, match="It broke"):
        [event async for event in await before_vllm.openai.responses.create(**body)]
