"""The gateway's metric of the time to first token."""

import asyncio
from contextlib import contextmanager

import pytest
from prometheus_client import REGISTRY

from mmstitch import Sampling
from tests.support.pictures import data_url, png
from tests.support.services import eventually
from tests.support.stand_in import StandIn, error
from tests.support.vllm import user

NAME = "mmstitch_time_to_first_token_seconds"
TIERS = ("miss", "joined", "store", "redis", "memory", "none")
CHAT = "/v1/chat/completions"


def counts():
    return {tier: REGISTRY.get_sample_value(f"{NAME}_count", {"tier": tier}) for tier in TIERS}


@contextmanager
def records(**expected):
    before = counts()
    yield
    added = {tier: count - before[tier] for tier, count in counts().items()}
    assert added == dict.fromkeys(TIERS, 0) | expected


def request_for(route, image):
    url = data_url(image)
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {
        CHAT: {"messages": [user(image)], "max_tokens": 3},
        "/v1/messages": {
            "messages": [{"role": "user", "content": [{"type": "image", "source": source}]}],
            "max_tokens": 3,
        },
        "/v1/responses": {
            "input": [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}],
            "max_output_tokens": 3,
        },
    }[route]


async def test_each_api_records_each_answer_once_under_its_slowest_source(services, tiny):
    gateway = await services.gateway(tiny)

    async def post(route, body):
        response = await gateway.http.post(route, json={"model": str(tiny), **body})
        assert response.is_success, response.text

    for seed, route in enumerate([CHAT, "/v1/messages", "/v1/responses"]):
        for stream in (False, True):
            body = request_for(route, png(40, 30 + stream, seed)) | {"stream": stream}
            with records(miss=1):
                await post(route, body)
            with records(memory=1):
                await post(route, body)
    with records(none=1):
        await post("/v1/completions", {"prompt": "What", "max_tokens": 3})
    with records(miss=1):
        await gateway.client.generate("What?", [png(40, 30), png(50, 30)], Sampling(3))
    with records():
        await gateway.client.prepare("What?", [png(60, 30)])


@pytest.fixture
async def before_stand_in(services, tiny):
    server = await services.enter_async_context(StandIn(tiny).running())
    gateway = await services.gateway(tiny, backend="vllm", backend_url=[server.url])

    async def post(**fields):
        return await gateway.http.post(CHAT, json={"messages": [user("What?")], **fields})

    server.post = post
    return server


async def test_a_stream_is_recorded_at_its_first_token_and_not_before_or_after(before_stand_in):
    server, first, rest = before_stand_in, asyncio.Event(), asyncio.Event()
    server.answer = lambda _: [{"choices": []}, first, "An", rest, " answer"]
    before = counts()["none"]
    with records():
        asking = asyncio.create_task(server.post(stream=True))
        await eventually(lambda: server.generated)
    first.set()
    await eventually(lambda: counts()["none"] == before + 1)
    with records():
        rest.set()
        assert (await asking).is_success


async def test_of_vllms_whole_answers_only_one_of_a_single_token_is_recorded(before_stand_in):
    server = before_stand_in
    with records():
        assert (await server.post()).json()["usage"]["completion_tokens"] == 2
    server.usage_details = {"completion_tokens": 1}
    with records(none=1):
        await server.post()
    server.answer = lambda _: [error(400, "refused")]
    with records():
        assert (await server.post(stream=True)).status_code == 400
