"""Tiny checkpoints in Mistral's own layout, against the chat route of vLLM, which reads it too."""

import pytest

from tests.support.mistral_layout import MistralReference
from tests.support.pictures import png
from tests.support.vllm import user, with_connector

pytestmark = pytest.mark.vllm

WIDE, TALL = png(90, 41), png(21, 30)  # one is shrunk, and one is grown


@pytest.fixture(scope="module", params=[(1, 3), (2, 7)], ids=["pixtral", "mistral3"])
def served(request, plugin, redis, tmp_path_factory):
    model = MistralReference(tmp_path_factory.mktemp("mistral"), *request.param).folder
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "mistral"]
    with with_connector(model, plugin, redis, *flags, pillow=False) as server:
        server.model = model
        yield server


@pytest.fixture
async def both(in_front, served, transport):
    return await in_front(served, served.model, transport)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_two_images_that_need_a_resize(both, stream):
    await both.agree([user(WIDE, "Compare", TALL, "the two [IMG] images.")], stream)


async def test_a_chat_with_a_system_message_tools_and_a_result(both):
    call = {"id": "call_abc123456", "type": "function"}
    call["function"] = {"name": "zoom", "arguments": '{"at":"é"}'}
    messages = [
        {"role": "system", "content": "Be brief."},
        user("What is this?", WIDE),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "A door.", "tool_call_id": call["id"]},
        {"role": "assistant", "content": "A house."},
        user(TALL, "And this?"),
    ]
    zoom = {"name": "zoom", "parameters": {"type": "object"}, "strict": True}
    tools = [{"type": "function", "function": f} for f in (zoom, {"name": "wait"})]
    await both.agree(messages, tools=tools)


async def test_an_answer_is_continued(both):
    messages = [user(WIDE, "What?"), {"role": "assistant", "content": "It is"}]
    await both.agree(messages, continue_final_message=True, add_generation_prompt=False)
