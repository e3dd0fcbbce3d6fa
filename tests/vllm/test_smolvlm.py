"""SmolVLM through mmstitch, against the same server's own chat route."""

import json

import pytest
from PIL import Image, ImageDraw

from mmstitch import Sampling
from mmstitch_gateway.backends.vllm import bodies
from tests.support import needs
from tests.support.pictures import as_file
from tests.support.vllm import said, user, with_connector

pytestmark = pytest.mark.vllm

EDGE = 1024  # five tiles or fewer: the server's tower may have one core
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": SCHEMA}}]


def disc(colour, size=(640, 300)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] // 2, size[1] // 2), 100, colour)
    return as_file(image)


RED, BLUE, GREEN = disc("red"), disc("blue"), disc("green", (300, 640))
QUESTION = "What colour is the circle?"
STREAM = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(smolvlm, plugin, redis):
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    flags += ["--enable-prompt-tokens-details"]
    with with_connector(smolvlm, plugin, redis, *flags, size={"longest_edge": EDGE}) as server:
        yield server


@pytest.fixture
async def both(in_front, server, smolvlm, transport):
    """One namespace for each transport: its first test of an image is the one that moves rows."""
    options = {"longest_edge": str(EDGE)}
    return await in_front(server, smolvlm, transport, options, namespace=transport)


async def test_two_images_of_one_size_get_their_own_answers_and_share_no_prefix(both):
    red = await both.agree([user(RED, QUESTION)])
    blue = await both.agree([user(BLUE, QUESTION)], stream=True)
    again = await both.agree([user(BLUE, "And its shape?")])
    assert "red" in said(red["choices"][0])["content"].lower()
    assert "blue" in said(blue["choices"][0])["content"].lower()
    assert blue["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


@pytest.mark.parametrize("transport", ["connector"])
async def test_a_real_photo_that_is_stored_on_its_side(both):
    photo = needs.third_party("images/public/Landscape_6.jpg").read_bytes()
    reply = await both.agree([user(photo, "What is in this picture?")], max_tokens=24)
    assert "waterfall" in said(reply["choices"][0])["content"].lower()


async def test_several_images_with_one_of_them_twice(both):
    await both.agree([user(GREEN, RED, GREEN, "How do they differ?")])


@STREAM
async def test_a_json_schema(both, stream):
    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    reply = await both.agree([user(RED, QUESTION)], stream, response_format=wanted, max_tokens=40)
    assert json.loads(reply["choices"][0]["message"]["content"]) == {"colour": "red"}


@STREAM
async def test_a_forced_tool_call(both, stream):
    forced = {"type": "function", "function": {"name": "paint"}}
    reply = await both.agree(
        [user(RED, QUESTION)], stream, tools=TOOLS, tool_choice=forced, max_tokens=60
    )
    assert [call["name"] for call in said(reply["choices"][0])["calls"]] == ["paint"]


@STREAM
async def test_with_a_parser_at_work_the_rest_is_as_on_the_chat_route(both, stream):
    messages = [user(RED, "Describe the image.")]
    await both.agree([user(RED, QUESTION)], stream, tools=TOOLS)
    await both.agree(messages, stream, tools=TOOLS, tool_choice="required", max_tokens=60)
    stopped = await both.agree(messages, stream, tools=TOOLS, stop=["red cir"], max_tokens=40)
    assert stopped["choices"][0]["stop_reason"] == "red cir"


async def test_grpc_gives_the_chat_routes_answer(both):
    body = {"messages": [user(RED, QUESTION)], "temperature": 0, "return_token_ids": True}
    (theirs,) = both.theirs(body | {"max_tokens": 12})["choices"]
    ours = await both.gateway.client.generate(QUESTION, [RED], Sampling(12, temperature=0))
    assert (ours.text, ours.token_ids) == (theirs["message"]["content"], theirs["token_ids"])
    assert ours.summary.finish_reason == theirs["finish_reason"]


async def test_flushing_redis_between_two_turns_fails_nothing(both, redis):
    first = [user(BLUE, "Is it round?")]
    answer = said((await both.agree(first))["choices"][0])["content"]
    redis.client.flushall()
    later = [*first, {"role": "assistant", "content": answer}, user(RED, "And this one?")]
    # With a new salt, the prefix cache cannot stand in for the entries.
    await both.agree(later, cache_salt="new")


@pytest.mark.falls_back
@STREAM
@pytest.mark.parametrize("transport", ["connector"])
async def test_an_entry_that_goes_before_vllm_reads_it_is_sent_inline(
    both, redis, monkeypatch, stream
):
    by_reference = bodies.by_reference

    def too_late(*arguments):
        redis.client.flushall()
        return by_reference(*arguments)

    monkeypatch.setattr(bodies, "by_reference", too_late)
    unseen = disc("black" if stream else "grey")  # the connector keeps those that it has read
    await both.agree([user(unseen, QUESTION)], stream)
