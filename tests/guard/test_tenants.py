"""Namespaces share the load limits and the queues, and what is within the limits is served."""

import asyncio
import threading
import time

import pytest

from mmstitch_gateway.frontends.http.data_urls import DataUrl
from tests.support.pictures import data_url, png
from tests.support.processes import PATIENCE_SECONDS
from tests.support.services import eventually
from tests.support.stand_in import StandIn

KEYS = {"api_keys": "a:key-a,b:key-b"}
PATCHES = 256  # of an image of 20x4


async def outcomes(tasks):
    results = await asyncio.gather(*tasks, return_exceptions=True)
    return [type(result).__name__ for result in results]


@pytest.mark.parametrize(
    "limits",
    [
        {"max_queue_tokens": 3 * PATCHES},
        {"max_open_requests": 2},
        {"max_open_request_bytes": 3000},
    ],
    ids=str,
)
@pytest.mark.parametrize("replicas", [1, 2])
async def test_an_idle_fleet_serves_64_images_that_its_encoders_cannot_take_at_once(
    services, tiny, limits, replicas
):
    encoders = [(await services.encoder(tiny, **limits)).address for _ in range(replicas)]
    images = [png(20, 4, seed) for seed in range(64)]
    server = StandIn(tiny, context=2**20)
    await services.enter_async_context(server.running())
    gateway = await services.gateway(tiny, None, encoders, backend="vllm", backend_url=[server.url])
    answer = await gateway.client.generate("What?", images)
    assert [image.cache for image in answer.summary.images] == ["miss"] * 64


@pytest.mark.parametrize(
    ("gateway_limits", "encoder_limits"),
    [
        ({"max_open_requests": 16}, {}),
        ({}, {"max_open_requests": 16}),
        ({}, {"max_queue_tokens": 16 * PATCHES}),
    ],
    ids=str,
)
async def test_a_tenant_alone_may_use_everything_and_another_still_gets_its_share(
    services, tiny, tower, tenants, gateway_limits, encoder_limits
):
    encoder = await services.encoder(tiny, **encoder_limits)
    gateway = await services.gateway(
        tiny, None, [encoder.address], backend="none", **KEYS, **gateway_limits
    )
    a, b = await tenants(gateway)

    async def send(client, seeds):
        """One at a time, each until it is queued or refused."""
        tasks = []
        for seed in seeds:
            queued = tower.images_queued
            tasks.append(task := asyncio.create_task(client.prepare("", [png(20, 4, seed)])))
            await eventually(lambda t=task, q=queued: t.done() or tower.images_queued > q)
        return tasks

    with tower.held():
        flood = await send(a, range(20))
        other = await send(b, range(8))
    assert await outcomes(flood) == ["PreparedPrompt"] * 16 + ["OverloadedError"] * 4
    assert await outcomes(other) == ["PreparedPrompt"] * 8


async def test_one_tenants_large_request_does_not_make_another_wait_for_it(
    services, tiny, tower, tenants
):
    encoder = await services.encoder(tiny, batch_tokens=64)
    a, b = await tenants(
        await services.gateway(tiny, None, [encoder.address], backend="none", **KEYS)
    )
    with tower.held():
        large = asyncio.create_task(a.prepare("", [png(20, 4, seed) for seed in range(16)]))
        await eventually(lambda: tower.images_queued == 16)
        small = asyncio.create_task(b.prepare("", [png(20, 4, 99)]))
        await eventually(lambda: tower.images_queued == 17)
    await asyncio.gather(large, small)
    own = {id(piece) for piece in tower.queued[-1]}
    turns = [turn for turn, (piece,) in enumerate(tower.batches) if id(piece) in own]
    assert len(tower.batches) > 60
    assert len(turns) == len(own)
    assert turns[-1] <= 2 * len(own) + 1


async def test_a_saturated_gateway_refuses_its_busiest_tenant_and_keeps_its_streams(
    services, tiny, tenants, caplog
):
    server, finish = StandIn(tiny), asyncio.Event()
    server.answer = lambda _: ["An", finish, " answer"]
    await services.enter_async_context(server.running())
    gateway = await services.gateway(tiny, backend="vllm", backend_url=[server.url], **KEYS)
    a, b = await tenants(gateway)
    streams = [asyncio.create_task(a.generate("Hi")) for _ in range(40)]
    await eventually(lambda: len(server.generated) == 40)

    async def hog_the_loop():
        while True:
            time.sleep(0.12)  # noqa: ASYNC251
            await asyncio.sleep(0)

    async def is_refused():
        headers = {"Authorization": "Bearer key-a"}
        response = await gateway.http.get("/v1/models", headers=headers)
        return response.status_code == 429 and "--max-loop-lag-seconds" in response.text

    hog = asyncio.create_task(hog_the_loop())
    await eventually(is_refused)
    assert (await b.tokenize("Hi")).token_ids
    hog.cancel()
    finish.set()
    assert {answer.text for answer in await asyncio.gather(*streams)} == {"An answer"}
    assert (await a.tokenize("Hi")).token_ids
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


async def test_one_tenants_slow_data_urls_leave_a_thread_for_another(services, tiny, monkeypatch):
    gateway = await services.gateway(tiny, max_loop_lag_seconds=PATIENCE_SECONDS, **KEYS)
    decode, go_on, held = DataUrl.decode, threading.Event(), []

    def slow_for_percents(url, kind):
        if url.text[-1:] == b"%":
            held.append(url)
            go_on.wait(PATIENCE_SECONDS)
        return decode(url, kind)

    def post(key, *urls):
        parts = [{"type": "image_url", "image_url": url} for url in urls]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 1}
        headers = {"Authorization": f"Bearer {key}"}
        return gateway.http.post("/v1/chat/completions", json=body, headers=headers)

    monkeypatch.setattr(DataUrl, "decode", slow_for_percents)
    flood = asyncio.gather(*(post("key-a", *["data:,%"] * 64) for _ in range(40)))
    await eventually(lambda: len(held) >= 4)
    response = await post("key-b", data_url(png(300, 300)))
    assert (response.status_code, flood.done()) == (200, False)
    go_on.set()
    assert {response.status_code for response in await flood} == {400}
