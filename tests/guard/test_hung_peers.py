"""A stopped peer loses its requests to another, and a busy one keeps them."""

import asyncio
import json
import signal
from contextlib import contextmanager

import httpx
import pytest

from mmstitch_gateway.backends.vllm import server as vllm_server
from mmstitch_gateway.core.gateway import Gateway
from mmstitch_gateway.replicas import members
from mmstitch_gateway.replicas.watchdog import HUNG_SECONDS, Watchdog
from tests.support import bare_vllm
from tests.support.fleet import Processes
from tests.support.pictures import png
from tests.support.processes import PATIENCE_SECONDS, wait_until
from tests.support.services import eventually
from tests.support.stand_in import StandIn, error
from tests.support.vllm import joined, user

ROUTE = "/v1/chat/completions"


@contextmanager
def stopped(*processes):
    for process in processes:
        process.popen.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            process.popen.send_signal(signal.SIGCONT)


def question(seed, **fields):
    return {"messages": [user(png(20, 9, seed), "What?")], "echo_rows": True, **fields}


def port_in(text):
    return json.JSONDecoder().raw_decode(text)[0]["port"]


async def test_requests_leave_a_stopped_tokenizer_encoder_and_vllm_which_later_return(tiny):
    with Processes() as start:
        servers = [start.enter_context(bare_vllm.start(tiny)) for _ in range(2)]
        tokenizers = [start.serve("tokenizer", tiny) for _ in range(2)]
        encoders = [start.serve("encoder", tiny, "--dtype", "float32") for _ in range(2)]
        urls = ",".join(server.url for server in servers)
        gateway = start.gateway(
            tiny, tokenizers, encoders, "--backend", "vllm", "--backend-url", urls
        ).ready()

        def all_are_healthy():
            lines = gateway.metrics().splitlines()
            return [x[-3:] for x in lines if x.startswith("mmstitch_peers{")] == ["2.0"] * 3

        wait_until(all_are_healthy, "six peers")
        url = f"http://127.0.0.1:{gateway.port}"
        async with httpx.AsyncClient(
            base_url=url, timeout=PATIENCE_SECONDS, trust_env=False
        ) as http:

            async def open_stream(seed):
                body = question(seed, stream=True, max_tokens=1000, token_seconds=1)
                response = await http.send(
                    http.build_request("POST", ROUTE, json=body), stream=True
                )
                lines = (line async for line in response.aiter_lines() if line)
                await anext(lines)
                chunk = json.loads((await anext(lines))[6:])
                return port_in(chunk["choices"][0]["delta"]["content"]), lines

            streams = await asyncio.gather(*map(open_stream, range(24)))
            assert {port for port, _ in streams} == {server.port for server in servers}
            with stopped(servers[0], tokenizers[0], encoders[0]):
                posts = (http.post(ROUTE, json=question(100 + seed)) for seed in range(24))
                for reply in map(joined, await asyncio.gather(*posts)):
                    assert port_in(reply["choices"][0]["message"]["content"]) == servers[1].port
                for port, lines in streams:
                    if port == servers[0].port:
                        rest = "".join([line async for line in lines])
                        assert f"{port} has not answered" in rest
                    else:
                        for _ in range(HUNG_SECONDS + 3):
                            assert '"content":"a' in await anext(lines)
        wait_until(all_are_healthy, "their return")


async def test_a_request_returns_to_a_vllm_that_is_back_from_a_hang_if_the_other_fails(
    services, tiny
):
    servers, visited = [StandIn(tiny), StandIn(tiny)], []
    hang, failure = asyncio.Event(), asyncio.Event()

    def answer(server):
        visited.append(server)
        if len(visited) == 1:
            server.stall = hang
            return [hang, "Too late"]
        return [failure, error(503, "stopping")] if len(visited) == 2 else ["Back"]

    for server in servers:
        server.answer = lambda _, server=server: answer(server)
        await services.enter_async_context(server.running())
    gateway = await services.gateway(tiny, backend="vllm", backend_url=[s.url for s in servers])

    async def both_are_healthy():
        return 'mmstitch_peers{peer="backend"} 2.0' in (await gateway.http.get("/metrics")).text

    await eventually(both_are_healthy)
    request = asyncio.create_task(gateway.http.post(ROUTE, json={"messages": [user("Hi")]}))
    await eventually(lambda: len(visited) == 2)
    hang.set()
    await eventually(both_are_healthy)
    failure.set()
    assert joined(await request)["choices"][0]["message"]["content"] == "Back"
    assert visited[0] is visited[2] is not visited[1]


async def test_a_long_prefill_and_a_slow_tower_are_left_alone(services, tiny, tower, caplog):
    server, prefilled = StandIn(tiny), asyncio.Event()
    server.answer = lambda _: [prefilled, "Late"]
    await services.enter_async_context(server.running())
    gateway = await services.gateway(tiny, backend="vllm", backend_url=[server.url])
    with tower.held():
        waiting = asyncio.gather(
            gateway.client.generate("Hi"), gateway.client.prepare("What?", [png(20, 9)])
        )
        await asyncio.sleep(HUNG_SECONDS + 3)
        prefilled.set()
    answer, prepared = await waiting
    assert (answer.text, prepared.images[0].cache, len(server.generated)) == ("Late", "miss", 1)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


async def test_a_replica_that_is_heard_from_is_not_hung_however_slow_its_check(monkeypatch):
    monkeypatch.setattr("mmstitch_gateway.replicas.watchdog._TICK_SECONDS", 0.01)
    monkeypatch.setattr("mmstitch_gateway.replicas.watchdog._STALE_CHECK_SECONDS", 0.5)
    monkeypatch.setattr("mmstitch_gateway.replicas.watchdog.HUNG_SECONDS", 0.1)
    watchdog = Watchdog("it")
    check = asyncio.create_task(watchdog.run_check(asyncio.Event().wait()))
    while not check.done():
        watchdog.note_sign_of_life()
        await asyncio.sleep(0)
    assert (check.result(), watchdog.is_hung) == (None, False)


async def test_a_failed_probe_for_the_connector_leaves_the_server_serving_and_is_repeated(
    services, tiny, redis_server, monkeypatch
):
    monkeypatch.setattr(vllm_server, "_CONNECTOR_RETRY_SECONDS", 0.1)
    server = StandIn(tiny, connector=True)
    server.fails_connector_probe = True
    await services.enter_async_context(server.running())
    encoder = await services.encoder(tiny, redis_url=redis_server.url)
    gateway = await services.gateway(
        tiny, None, [encoder.address], backend="vllm", backend_url=[server.url]
    )

    async def goes_by_connector():
        assert (await gateway.client.generate("What?", [png(20, 9)])).text == "An answer"
        return "ec_transfer_params" in server.generated[-1]

    assert not await goes_by_connector()
    server.fails_connector_probe = False
    await eventually(goes_by_connector)


@pytest.mark.parametrize(("owner", "name"), [(Gateway, "check_peers"), (members, "resolve")])
async def test_readiness_goes_on_changing_after_a_bug_in_a_background_task(
    services, tiny, monkeypatch, caplog, owner, name
):
    encoder = await services.encoder(tiny)
    gateway = await services.gateway(tiny, encoders=[encoder.address], backend="none")
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *_: 1 / 0)
        await eventually(lambda: "background task" in caplog.text)
    await encoder.stop()
    await eventually(gateway.is_unready)
    assert "mmstitch_task_failures_total{" in (await gateway.http.get("/metrics")).text


async def test_a_server_whose_list_of_models_makes_no_sense_is_unhealthy_until_it_does(
    services, tiny
):
    server = StandIn(tiny)
    await services.enter_async_context(server.running())
    gateway = await services.gateway(tiny, backend="vllm", backend_url=[server.url])
    cards, server.cards = server.cards, [{"no": "id"}]
    await eventually(gateway.is_unready)
    server.cards = cards
    await eventually(gateway.is_ready)
