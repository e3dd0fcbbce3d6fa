"""Idle sockets, and bodies that never come, take nothing that other callers need."""

import asyncio
import json
import resource
import socket
from contextlib import ExitStack

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from mmstitch.runtime import memory_guard
from tests.support.fleet import Processes
from tests.support.pictures import png
from tests.support.processes import PATIENCE_SECONDS
from tests.support.services import eventually
from tests.support.vllm import user

ROUTE = "/v1/chat/completions"
QUESTION = {"messages": [user(png(20, 9), "What?")], "max_tokens": 1}
MIB = 2**20


@pytest.fixture
async def announce():
    """Opens a request with that Content-Length, and sends only the start of its body."""
    writers = []

    async def announce(gateway, length, sent=b"{"):
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port - 1)
        writers.append(writer)
        head = f"POST {ROUTE} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n"
        writer.write(head.encode() + sent)
        await writer.drain()
        return reader

    yield announce
    for writer in writers:
        writer.close()


@pytest.fixture
def many_descriptors():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard != resource.RLIM_INFINITY and hard < 8192:
        pytest.skip("this system allows too few open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 8192), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


async def test_bodies_that_are_announced_and_never_sent_hold_no_bytes_and_no_slots(
    many_descriptors, services, tiny, announce
):
    gateway = await services.gateway(tiny)
    readers = [await announce(gateway, 250 * MIB) for _ in range(2100)]
    assert b"is still arriving" in await readers[0].readuntil(b"}}")
    assert (await gateway.http.post(ROUTE, json=QUESTION)).status_code == 200
    assert (await gateway.client.tokenize("Hi")).token_ids


async def test_grpc_calls_that_send_no_request_hold_no_slots(services, tiny):
    gateway = await services.gateway(tiny, backend="none", max_open_requests=4)
    async with grpc.aio.insecure_channel(gateway.address) as channel:
        methods = ["/mmstitch.v1.GatewayService/Prepare", "/grpc.health.v1.Health/Check"]
        silent = [channel.stream_stream(method)() for method in methods for _ in range(300)]
        await asyncio.wait(
            [asyncio.create_task(call.details()) for call in silent[:300]],
            return_when=asyncio.FIRST_COMPLETED,
        )
        assert (await gateway.client.tokenize("Hi")).token_ids
        reply = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == reply.SERVING
        assert not all(call.done() for call in silent[300:])


async def test_an_upload_that_has_stalled_gives_way_when_its_bytes_are_needed(
    services, tiny, announce
):
    gateway = await services.gateway(tiny, max_open_request_bytes=9000)
    stalled = await announce(gateway, 9000, b" " * 8990)

    async def status():
        return (await gateway.http.post(ROUTE, json=QUESTION)).status_code

    async def is_counted():
        return "\nmmstitch_open_request_bytes 8990" in (await gateway.http.get("/metrics")).text

    async def is_served():
        return await status() == 200

    await eventually(is_counted)
    await eventually(is_served)
    assert b"is still arriving" in await stalled.readuntil(b"}}")

    async def unannounced():
        yield json.dumps(QUESTION).encode()
        for _ in range(9):
            yield b" " * 1000

    response = await gateway.http.post(ROUTE, content=unannounced())
    assert "--max-open-request-bytes" in response.text


async def test_a_body_that_does_not_come_in_time_is_refused(services, tiny, announce):
    gateway = await services.gateway(tiny, backend="none", transfer_timeout_seconds=1)
    assert b"--transfer-timeout-seconds" in await (await announce(gateway, 99)).readuntil(b"}}")


def test_more_idle_sockets_than_the_gateway_has_descriptors_keep_no_caller_out(
    many_descriptors, tiny, tmp_path
):
    with Processes() as start, ExitStack() as idle:
        peers = [start.serve("tokenizer", tiny)], [start.serve("encoder", tiny)]
        limited = tmp_path / "limited"
        limited.write_text(f'#!/bin/sh\nulimit -n 300\nexec {start.program} "$@"\n')
        limited.chmod(0o755)
        start.program = limited
        gateway = start.gateway(tiny, *peers, "--drain-seconds", 1).ready()
        assert gateway.client.tokenize("Hi").token_ids
        for port in [gateway.port, gateway.port + 1] * 600:
            idle.enter_context(socket.create_connection(("127.0.0.1", port)))
        url = f"http://127.0.0.1:{gateway.port}/v1/models"
        assert httpx.get(url, timeout=PATIENCE_SECONDS, trust_env=False).status_code == 200
        assert gateway.client.prepare("What?", [png(20, 9)]).embeddings


async def test_grpc_requests_still_arriving_are_refused_once_the_gateway_is_too_large(
    services, tiny, monkeypatch
):
    gateway = await services.gateway(tiny, backend="none")
    async with grpc.aio.insecure_channel(gateway.address) as channel:
        arriving = channel.stream_stream("/mmstitch.v1.GatewayService/Prepare")()
        await asyncio.sleep(0.3)
        assert not arriving.done()
        with monkeypatch.context() as patch:
            patch.setattr(memory_guard, "resident_bytes", lambda: 2**50)
            assert "is still arriving" in await arriving.details()
    assert (await gateway.client.tokenize("Hi")).token_ids


async def test_an_http_client_that_never_reads_is_disconnected(services, tiny):
    gateway = await services.gateway(tiny, backend="none", transfer_timeout_seconds=1)
    with socket.socket() as deaf:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        deaf.connect(("127.0.0.1", gateway.port - 1))
        deaf.setblocking(False)

        def is_disconnected():
            try:
                deaf.send(b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n" * 20)
            except BlockingIOError:
                return False
            except ConnectionError:
                return True

        await eventually(is_disconnected)
    assert await gateway.is_ready()
