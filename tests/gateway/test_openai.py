"""The HTTP door of `mmstitch up`, through the official client."""

import base64

import httpx
import openai
import pytest

from tests.support.pictures import png, sha256


@pytest.fixture(scope="module")
def client(stack):
    with openai.OpenAI(base_url=stack.base_url, api_key="unused", max_retries=0) as client:
        yield client


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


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


def test_fields_that_ask_for_nothing_are_accepted(client):
    plain = ask(client).choices[0].message.content
    reply = ask(client, n=1, presence_penalty=0, user="u", logprobs=None, temperature=0)
    assert reply.choices[0].message.content == plain


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 2}, "n: "),
        ({"extra_body": {"min_p": 0.1}}, "min_p: "),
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
