"""Today's connector in a real vLLM, behind services of release 0.1, as when it is upgraded first.

test_connector.py and test_videos.py have the reverse.
"""

import asyncio
from types import SimpleNamespace

import httpx
import pytest

from tests.support.pictures import png
from tests.support.release import Release
from tests.support.vllm import START_SECONDS, Both, user, with_connector

pytestmark = pytest.mark.vllm


async def test_it_serves_each_mix_of_gateway_and_encoder(
    services, checkpoint, plugin, redis, tmp_path
):
    model = checkpoint("qwen3_vl")
    with (
        with_connector(model, plugin, redis, pillow=False) as server,
        Release(tmp_path).processes() as old,
    ):
        tokenizer = await services.tokenizer(model)
        old_encoder = await asyncio.to_thread(old.encoder(model, redis).ready)
        todays_encoder = await services.encoder(model, redis_url=redis.url)

        async def old_gateway(encoder):
            flags = ("--backend", "vllm", "--backend-url", server.url)
            gateway = old.gateway(
                model, [tokenizer], [encoder], *flags, "--backend-transport", "connector"
            )
            await asyncio.to_thread(gateway.ready)
            url = f"http://127.0.0.1:{gateway.port}"
            http = httpx.AsyncClient(base_url=url, timeout=START_SECONDS, trust_env=False)
            return SimpleNamespace(http=await services.enter_async_context(http))

        gateways = [
            await old_gateway(old_encoder),
            await old_gateway(todays_encoder),
            await services.gateway(
                model,
                tokenizer.address,
                [old_encoder.address],
                backend="vllm",
                backend_url=[server.url],
                backend_transport="connector",
            ),
        ]
        for seed, gateway in enumerate(gateways):
            # In whole Qwen cells, so that vLLM's own route resizes nothing.
            await Both(gateway, server).agree([user(png(56, 48, seed), "What?")])
            assert "mmstitch_inline_repeats_total 0.0" in (await gateway.http.get("/metrics")).text
