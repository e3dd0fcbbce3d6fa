"""The gateway lets go of a request's files once their embeddings are cached."""

import asyncio
import gc
import json
import tracemalloc

import pytest

from tests.support.pictures import png
from tests.support.services import eventually
from tests.support.stand_in import StandIn, error
from tests.support.vllm import user

ROUTE = "/v1/chat/completions"
MIB = 2**20
PHOTO = png(20, 9) + bytes(MIB)


@pytest.fixture
async def server(services, tiny):
    return await services.enter_async_context(StandIn(tiny, connector=True).running())


@pytest.fixture
def in_front(services, tiny, server, redis_server):
    async def start(**settings):
        encoder = await services.encoder(tiny, redis_url=redis_server.url, memory_cache_bytes=0)
        urls = [server.url]
        return await services.gateway(
            tiny, None, [encoder.address], backend="vllm", backend_url=urls, **settings
        )

    return start


@pytest.mark.parametrize("transport", ["inline", "connector"])
@pytest.mark.parametrize("has_first_token", [True, False], ids=["streaming", "queued in vLLM"])
async def test_many_more_requests_stay_open_than_their_uploads_would_fit(
    in_front, server, transport, has_first_token
):
    finish = asyncio.Event()
    server.answer = lambda _: ["An", finish] if has_first_token else [finish, "An"]
    gateway = await in_front(max_open_request_bytes=4 * MIB, backend_transport=transport)

    async def post(photo):
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port - 1)
        body = json.dumps({"messages": [user(photo, "What?")], "stream": True}).encode()
        head = f"POST {ROUTE} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        return reader, writer

    async def open_one(number):
        connection = await post(PHOTO + b"%d" % number)
        await eventually(lambda: len(server.generated) > number)
        return connection

    connections = [await open_one(0)]
    tracemalloc.start()
    gc.disable()  # or it could hide a cycle that holds them
    try:
        connections += [await open_one(number) for number in range(1, 20)]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        gc.enable()
        tracemalloc.stop()
    finish.set()
    for reader, writer in connections:
        assert b'"finish_reason":"stop"' in await reader.readuntil(b"[DONE]")
        writer.close()
    assert held < 8 * MIB


async def test_over_grpc_too_an_open_stream_holds_no_upload(in_front, server):
    finish = asyncio.Event()
    server.answer = lambda _: ["An", finish]
    gateway = await in_front(max_open_request_bytes=3 * MIB)
    streams = [gateway.client.stream("What?", [PHOTO + b"%d" % number]) for number in range(10)]
    assert [(await anext(stream)).text for stream in streams] == ["An"] * 10
    finish.set()
    for stream in streams:
        assert [event async for event in stream][-1].finish_reason == "stop"


@pytest.mark.parametrize(("limit", "status"), [(8 * MIB, 200), (2 * MIB, 503)])
async def test_a_spare_file_makes_up_for_a_lost_entry_and_its_absence_is_no_client_error(
    in_front, server, redis_server, limit, status
):
    def lose_the_entry(request):
        if "ec_transfer_params" not in request:
            return ["Inline"]
        redis_server.client.flushall()
        return [error(500, "Internal")]

    server.answer = lose_the_entry
    gateway = await in_front(max_open_request_bytes=limit)
    response = await gateway.http.post(ROUTE, json={"messages": [user(PHOTO, "What?")]})
    assert response.status_code == status
    assert ("Inline" if status == 200 else "try again") in response.text
