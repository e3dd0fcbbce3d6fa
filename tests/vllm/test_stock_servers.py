"""Servers without the connector: what works with them, and what the gateway says at start-up."""

import os
import signal

import pytest

from mmstitch import Sampling
from mmstitch.errors import SetupError, UnavailableError
from tests.support.checkpoints import as_released
from tests.support.pictures import png
from tests.support.reference import Reference
from tests.support.services import eventually
from tests.support.vllm import user, vllm_server

pytestmark = pytest.mark.vllm

NO_TOWER = ("--limit-mm-per-prompt", '{"image": 0}')


@pytest.fixture
def model(checkpoint, tmp_path):
    return as_released(checkpoint("llava_next"), tmp_path / "model")


async def test_a_server_with_a_key_and_without_its_tower(model, tiny, in_front):
    images = [png(90, 40), png(30, 70)]
    flags = ("--enable-scale-out", "--enable-mm-embeds", *NO_TOWER, "--api-key", "secret")
    with vllm_server(model, *flags, "--served-model-name", "other") as server:
        key = {"backend_api_key": "secret"}
        client = (await in_front(server, model, "auto", **key)).gateway.client
        answer = await client.generate("Compare.", images, Sampling(12, temperature=0))
        assert answer.token_ids == Reference(model).greedy("Compare.", images, 12)[0]

        with pytest.raises(SetupError, match="--ec-transfer-config"):
            await in_front(server, model, "connector", **key)
        with pytest.raises(SetupError, match="--backend-api-key"):
            await in_front(server, model, "auto")
        with pytest.raises(SetupError, match=r"serves 'other', not .*--backend-model"):
            await in_front(server, tiny, "auto", **key)


@pytest.mark.parametrize(
    ("flags", "missing"),
    [((), "--enable-scale-out"), (("--enable-scale-out", *NO_TOWER), "--enable-mm-embeds")],
)
async def test_a_missing_flag_is_named(model, in_front, flags, missing):
    with vllm_server(model, *flags) as server, pytest.raises(SetupError, match=missing):
        await in_front(server, model, "auto")


async def test_a_request_to_a_stopped_server_fails_and_the_server_serves_when_it_goes_on(
    model, in_front
):
    with vllm_server(model, "--enable-scale-out", "--enable-mm-embeds", *NO_TOWER) as server:
        gateway = (await in_front(server, model, "auto")).gateway
        os.killpg(server.pid, signal.SIGSTOP)
        try:
            with pytest.raises(UnavailableError, match="has not answered"):
                await gateway.client.generate("Hi", sampling=Sampling(2))
            await eventually(gateway.is_unready)
        finally:
            os.killpg(server.pid, signal.SIGCONT)
        await eventually(gateway.is_ready)
        assert (await gateway.client.generate("Hi", sampling=Sampling(2))).token_ids


async def test_a_limit_past_the_context_is_cut_and_the_version_is_the_servers(model, in_front):
    flags = ("--enable-scale-out", "--enable-mm-embeds", *NO_TOWER, "--max-model-len", 64)
    with vllm_server(model, *flags) as server:
        both = await in_front(server, model, "auto")
        reply = await both.ours({"messages": [user("Hi")], "max_tokens": 10**6, "ignore_eos": True})
        assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
            64,
            "length",
        )
        version = (await both.gateway.http.get("/version")).json()["version"]
        assert version == server.http.get("/version").json()["version"]
