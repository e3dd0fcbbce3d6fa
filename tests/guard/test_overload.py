import asyncio
from contextlib import suppress

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from mmstitch import errors
from mmstitch.runtime import health
from mmstitch.v1 import gateway_pb2, gateway_pb2_grpc
from tests.support import checkpoints
from tests.support.pictures import png
from tests.support.processes import free_ports
from tests.support.services import eventually
from tests.support.vllm import user

ROUTE = "/v1/chat/completions"


def question(seed):
    return {"messages": [user(png(20, 9, seed), "What?")], "max_tokens": 1}


@pytest.fixture
async def probe():
    async with httpx.AsyncClient(trust_env=False) as http:
        yield lambda port, path: http.get(f"http://127.0.0.1:{port}{path}")


async def test_both_doors_share_a_limit_that_holds_however_many_were_refused(
    services, tiny, tower, probe
):
    monitor = free_ports()
    gateway = await services.gateway(tiny, max_open_requests=2, monitor_port=monitor)
    for turn in range(3):
        with tower.held():
            held = asyncio.gather(
                gateway.http.post(ROUTE, json=question(turn)),
                gateway.client.prepare("What?", [png(9, 20, turn)]),
            )

            async def is_full():
                stats = (await probe(monitor, "/metrics")).text
                return len(tower.batches) and "\nmmstitch_open_requests 4.0" in stats

            await eventually(is_full)  # two in the gateway and two in the encoder, in one process
            for _ in range(20):
                response = await gateway.http.post(ROUTE, json=question(9))
                assert (response.status_code, response.headers["retry-after"]) == (429, "1")
                with pytest.raises(errors.OverloadedError, match="--max-open-requests"):
                    await gateway.client.tokenize("Hi")
            assert (await probe(monitor, "/readyz")).is_success
            assert await gateway.is_ready()
        assert (await held)[0].status_code == 200


async def test_a_client_that_stops_reading_loses_its_place(services, tmp_path):
    wide = checkpoints.idefics3(tmp_path, text_width=8192)
    limits = {"max_open_requests": 1, "transfer_timeout_seconds": 4}
    gateway = await services.gateway(wide, backend="none", **limits)
    images = [{"data": png(64, 64, seed)} for seed in range(4)]
    request = gateway_pb2.PrepareRequest(prompt={"text": "<image>" * 4}, images=images)
    async with grpc.aio.insecure_channel(gateway.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        replies = gateway_pb2_grpc.GatewayServiceStub(channel).Prepare(request)
        await replies.read()

        async def is_served():
            return (await gateway.http.get("/v1/models")).is_success

        assert not await is_served()
        await eventually(is_served)
        with suppress(grpc.RpcError):
            while await replies.read() is not grpc.aio.EOF:
                pass
        assert "--transfer-timeout-seconds" in await replies.details()


async def test_health_takes_no_large_request_and_a_watch_does_not_hold_up_a_drain(services, tiny):
    tokenizer = await services.tokenizer(tiny, drain_seconds=3600)
    async with grpc.aio.insecure_channel(tokenizer.address) as channel:
        stub, kind = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse
        with pytest.raises(grpc.RpcError, match="at most 4096 bytes"):
            await stub.Check(health_pb2.HealthCheckRequest(service="x" * 5000))
        watch = stub.Watch(health_pb2.HealthCheckRequest())
        assert (await watch.read()).status == kind.SERVING
        stopping = asyncio.create_task(tokenizer.stop())
        await eventually(stopping.done)
        assert (await watch.read()).status == kind.NOT_SERVING


async def test_on_shutdown_it_reports_not_ready_and_goes_on_serving_for_the_delay(
    services, tiny, probe
):
    monitor = free_ports()
    gateway = await services.gateway(tiny, monitor_port=monitor, shutdown_delay_seconds=2)
    stopping = asyncio.create_task(gateway.stop())
    await asyncio.sleep(0)
    assert (await gateway.client.tokenize("Hi")).token_ids
    assert (await probe(monitor, "/readyz")).text == "shutting down\n"
    assert not await gateway.is_ready()
    assert (await probe(monitor, "/healthz")).is_success
    await stopping


def test_liveness_fails_only_once_the_event_loop_has_stood_for_a_minute(monkeypatch):
    state = health.Health(lambda: "Redis is down")
    assert state.stuck() is None
    later = health.time.monotonic() + 61
    monkeypatch.setattr(health.time, "monotonic", lambda: later)
    assert "no work" in state.stuck()
    state.beat()
    assert state.stuck() is None
