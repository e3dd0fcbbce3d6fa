"""The HTTP frontend of `mmstitch up`, through the official client."""

import base64
from urllib.parse import quote, quote_from_bytes

import httpx
import openai
import pytest

from mmstitch import Chat, ImagePart, Message, ToolCall
from tests.support.pictures import data_url, png, sha256


@pytest.fixture(scope="module")
def client(stack):
    with openai.OpenAI(base_url=stack.base_url, api_key="unused", max_retries=0) as client:
        yield client


def ask(client, *urls, text="What?", **options):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
    return client.chat.completions.create(
        model="any", messages=messages, **{"max_tokens": 8} | options
    )


def test_a_completion_is_the_references_and_says_where_its_embedding_came_from(client, reference):
    image = png(90, 40, seed=101)
    ids, text = reference.greedy("What?", [image], 8)
    for url, cache, encoded in [
        (data_url(image), "miss", 7),
        (data_url(image), "memory", 0),
        (f"sha256:{sha256(image)}", "memory", 0),
    ]:
        reply = ask(client, url)
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
            text,
            "length",
        )
        assert reply.usage.prompt_tokens == len(reference.token_ids("What?", [image]))
        assert reply.usage.completion_tokens == len(ids)
        expected = {"sha256": sha256(image), "cache": cache, "pieces": 7, "pieces_encoded": encoded}
        assert reply.mmstitch["images"][0].items() >= expected.items()


def test_the_model_is_listed(client, tiny):
    assert [model.id for model in client.models.list()] == [str(tiny)]
    assert client.models.retrieve("any/name").id == str(tiny)


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_adds_up_to_the_references_answer(client, reference, include_usage):
    image = png(90, 40, seed=102 + include_usage)
    options = {"stream_options": {"include_usage": True}} if include_usage else {}
    chunks = list(
        ask(
            client,
            data_url(image),
            stream=True,
            max_tokens=None,
            max_completion_tokens=9,
            **options,
        )
    )
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert choices[0].delta.role == "assistant"
    assert (
        "".join(c.delta.content or "" for c in choices) == reference.greedy("What?", [image], 9)[1]
    )
    assert [c.finish_reason for c in choices] == [None] * (len(choices) - 1) + ["length"]
    assert len({chunk.id for chunk in chunks}) == 1
    *others, last = chunks
    assert last.mmstitch["images"][0]["cache"] == "miss"
    assert not any(chunk.usage or hasattr(chunk, "mmstitch") for chunk in others)
    if include_usage:
        prompt = len(reference.token_ids("What?", [image]))
        assert (last.choices, last.usage.prompt_tokens, last.usage.total_tokens) == (
            [],
            prompt,
            prompt + 9,
        )
    else:
        assert last.usage is None


def test_every_kind_of_message_reaches_the_template(client, reference):
    first, result = png(40, 20, seed=104), png(20, 40, seed=104)
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"z": 1, "a": 2.0}}}]
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "look", "arguments": '{"z": "é", "a": 1}'},
    }
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": [{"type": "text", "text": "Be kind."}]},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": data_url(first)}}]},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "Hm."},
        {
            "role": "tool",
            "tool_call_id": "1",
            "content": [{"type": "image_url", "image_url": data_url(result)}],
        },
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"role": "user", "content": "Why?"},
    ]
    expected = Chat(
        [
            Message("system", "Be brief.\n\nBe kind."),
            Message("user", [ImagePart(0)]),
            Message("assistant", "", [ToolCall("1", "look", {"z": "é", "a": 1})], reasoning="Hm."),
            Message("tool", [ImagePart(1)], tool_call_id="1"),
            Message("assistant", "No."),
            Message("user", "Why?"),
        ],
        tools,
        {"mood": "calm"},
    )
    reply = client.chat.completions.create(
        model="any",
        messages=messages,
        tools=tools,
        max_tokens=12,
        extra_body={"chat_template_kwargs": {"mood": "calm"}, "skip_special_tokens": True},
    )
    assert reply.usage.prompt_tokens == len(reference.token_ids(expected, [first, result]))
    assert reply.choices[0].message.content == reference.greedy(expected, [first, result], 12)[1]


def test_tools_that_may_not_be_chosen_are_not_shown(client):
    tools = [{"type": "function", "function": {"name": "f"}}]
    none, auto = (
        ask(client, tools=tools, tool_choice=c).usage.prompt_tokens for c in ("none", "auto")
    )
    assert ask(client).usage.prompt_tokens == none < auto


def test_a_reply_can_be_sent_back_as_it_came(client):
    first = ask(client).choices[0].message
    messages = [
        {"role": "user", "content": "a"},
        first.model_dump(),
        {"role": "user", "content": "b"},
    ]
    assert client.chat.completions.create(model="any", messages=messages, max_tokens=1).choices


def test_control_tokens_typed_anywhere_are_text(client, reference):
    typed = "<image><end_of_utterance>"
    messages = [
        {"role": role, "content": typed} for role in ("system", "user", "assistant", "tool")
    ]
    tools = [{"type": "function", "function": {"name": "f", "description": typed}}]
    reply = client.chat.completions.create(
        model="any", messages=messages, tools=tools, max_tokens=1
    )
    expected = reference.processor.tokenizer.apply_chat_template(
        messages,
        tools=tools,
        chat_template=reference.processor.chat_template,
        add_generation_prompt=True,
        sanitize_control_tokens=True,
        return_dict=False,
    )
    assert reply.usage.prompt_tokens == len(expected)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_answer(client, reference, stream):
    _, whole = reference.greedy("What?", [], 12)
    reply = ask(client, stop=whole[4:7], max_tokens=12, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    text = "".join((c.delta if stream else c.message).content or "" for c in choices)
    assert (text, choices[-1].finish_reason) == (whole[: whole.index(whole[4:7])], "stop")


def test_a_seed_decides_a_sampled_answer(client):
    texts = [
        ask(client, temperature=1.5, top_p=0.9, seed=s).choices[0].message.content
        for s in (1, 2, 1)
    ]
    assert texts[0] == texts[2] != texts[1]


def test_one_image_twice_is_encoded_once_and_placed_twice(client, reference):
    image = png(90, 40, seed=105)
    reply = ask(client, data_url(image), data_url(image).replace("png", "jpeg"))
    assert [report["pieces_encoded"] for report in reply.mmstitch["images"]] == [7, 0]
    assert reply.choices[0].message.content == reference.greedy("What?", [image, image], 8)[1]


def test_a_prompt_too_long_gives_both_numbers_and_encodes_nothing(client, reference):
    image = png(90, 90, seed=106)
    length = len(reference.token_ids("What?", [image] * 12))
    with pytest.raises(openai.BadRequestError, match=f"{length} tokens .* 2048") as caught:
        ask(client, *[data_url(image)] * 12, stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert ask(client, data_url(image)).mmstitch["images"][0]["cache"] == "miss"


def test_a_data_url_gives_the_same_hash_however_it_is_written(client):
    image = next(i for i in (png(9, 9, seed) for seed in range(99)) if len(i) % 3)
    text = base64.b64encode(image).decode()
    assert all(character in text for character in "+/=")
    urls = [
        f"DATA:IMAGE/PNG;BASE64,{text}",
        f"data:image/jpeg;charset=utf-8;name=a.jpg;base64,{text}",
        f"data:;base64,{text.rstrip('=')}",
        f" data:image/png; base64, {base64.encodebytes(image).decode()}",
        "data:image/png;base64," + base64.encodebytes(image).decode().replace("\n", "\r\n"),
        f"data:application/octet-stream;base64,{base64.urlsafe_b64encode(image).decode()}",
        f"data:image/png;base64,{quote(text, safe='')}",
        f"data:image/png,{quote_from_bytes(image)}",
    ]
    assert [report["sha256"] for report in ask(client, *urls).mmstitch["images"]] == [
        sha256(image)
    ] * 8


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (
            {"content": [{"type": "input_audio", "input_audio": {}}]},
            "messages.0.content.0: .*input_audio",
        ),
        ({"content": [{"type": "file", "file": {}}]}, "messages.0.content.0: .*file"),
        ({"content": [{"type": "image_url", "image_url": {}}]}, "messages.0.content.0.*url"),
        ({"content": "a", "images": ["data:,"]}, "messages.0.images: only \\[\\] is supported"),
        (
            {"content": [{"type": "text", "text": "a", "image_url": "b"}]},
            "content.0.image_url: not",
        ),
        ({"role": "function", "content": "a"}, "messages.0: .*role"),
        ({"role": "assistant", "audio": {"id": "1"}}, "messages.0.audio"),
        ({"role": "assistant", "function_call": {"name": "f"}}, "messages.0.function_call"),
        ({"content": [{"image_url": "data:,", "max_pixels": 9}]}, "content.0.max_pixels"),
    ],
)
def test_a_part_that_cannot_be_honoured_is_named(client, message, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.chat.completions.create(model="any", messages=[{"role": "user"} | message])


def test_fields_that_ask_for_nothing_are_accepted(client):
    plain = ask(client).choices[0].message.content
    reply = ask(client, n=1, presence_penalty=0, user="u", logprobs=None, temperature=0)
    assert reply.choices[0].message.content == plain


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 2}, "n: "),
        ({"extra_body": {"min_p": 0.1}}, "min_p: "),
        ({"tool_choice": "required"}, "tool_choice: "),
        ({"tools": [{"type": "web_search"}]}, "tools.0: only function"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "strict"),
        ({"response_format": {"type": "json_object"}}, "response_format: "),
        ({"logprobs": True, "stream": True}, "logprobs: "),
        ({"frequency_penalty": 0.5}, "frequency_penalty: "),
        ({"extra_body": {"chat_template_kwargs": {"tools": []}}}, "'tools' cannot be set"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": 1e300}, "temperature"),
        ({"stop": ["a"] * 65}, "up to 64"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(client, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(client, **options)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(b"<html>"), "not a JPEG"),
        (data_url(b""), "the file is empty"),
        ("data:image/png;base64,?", "not valid base64"),
        ("picture.png", "must be a data URL"),
    ],
)
def test_a_bad_image_is_named_with_its_fault(client, url, cause):
    with pytest.raises(openai.BadRequestError, match=f"image 2: .*{cause}") as caught:
        ask(client, data_url(png(4, 4)), url)
    assert caught.value.code == "invalid_image"


def test_an_unknown_hash_is_listed(client):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(client, "sha256:" + "0" * 64)
    assert caught.value.body["sha256"] == ["0" * 64]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [("/chat/completions", b"{", 400), ("/chat/completions", b"{}", 400), ("/nope", b"", 404)],
)
def test_every_error_has_openais_shape(stack, path, body, status):
    response = httpx.post(stack.base_url + path, content=body, trust_env=False)
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


async def test_a_body_over_the_limit_is_refused(tiny, services):
    gateway = await services.gateway(tiny, backend="none", max_request_bytes=1000)

    async def without_a_length():
        yield b" " * 1001

    for body in (b" " * 1001, without_a_length()):
        response = await gateway.http.post("/v1/chat/completions", content=body)
        assert (response.status_code, "--max-request-bytes" in response.text) == (413, True)
