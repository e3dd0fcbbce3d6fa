"""The connector inside a real vLLM: what it reads, and what it lives through."""

import asyncio
import random
import uuid

import httpx
import pytest

from tests.support.pictures import png
from tests.support.processes import free_ports
from tests.support.release import unpack_release
from tests.support.vllm import install_connector, said, user, with_connector

pytestmark = pytest.mark.vllm

# In whole Qwen cells, so that vLLM's own route resizes nothing.
IMAGES = [png(48 + 8 * (seed % 4), 48, seed) for seed in range(12)]
# A prompt takes several steps, and vLLM's encoder cache and ours hold only a few images each.
CRAMPED = ("--max-num-batched-tokens", 64, "--limit-mm-per-prompt", '{"video": 0}')
VARIABLES = {"VLLM_SERVER_DEV_MODE": 1, "MMSTITCH_MAX_CONNECTOR_BYTES": 2**17}


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_vl")


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "tensor parallel"])
def server(request, model, plugin, redis):
    flags = (*CRAMPED, "--tensor-parallel-size", request.param)
    with with_connector(model, plugin, redis, *flags, pillow=False, variables=VARIABLES) as server:
        yield server


def redis_reads(redis):
    """Only a read of an entry's values uses HMGET."""
    return redis.client.info("commandstats").get("cmdstat_hmget", {"calls": 0})["calls"]


def fresh():
    """With a new salt, the prefix cache cannot stand in for an image's rows."""
    return {"cache_salt": uuid.uuid4().hex}


async def test_rows_that_the_server_has_are_not_read_again(in_front, server, model, redis):
    both = await in_front(server, model, "connector")
    messages = [user(IMAGES[0], "What?")]
    await both.gateway.client.warm(IMAGES[0])
    before = redis_reads(redis)
    await both.agree(messages, **fresh())
    assert redis_reads(redis) == before + 1
    await both.agree(messages, **fresh())
    server.http.post("/reset_encoder_cache").raise_for_status()
    await both.agree(messages, **fresh())
    assert redis_reads(redis) == before + 1


async def test_a_new_image_comes_straight_from_its_encoder(in_front, server, model, redis):
    both = await in_front(server, model, "connector", encoder={"connector_port": free_ports()})
    await both.agree([user(IMAGES[0], "What?")])  # the gateway has then learnt the features
    before = redis_reads(redis)
    await both.agree([user(png(32, 32, seed=99), "What?")])
    assert redis_reads(redis) == before


async def test_a_hit_in_the_store_reaches_the_server(in_front, server, model, redis, tmp_path):
    store = {"store_url": str(tmp_path)}
    warming = await in_front(server, model, "connector", encoder=store, namespace="stored")
    redis.client.flushall()
    for index, direct in enumerate([{}, {"connector_port": free_ports()}]):
        image = png(32, 40, seed=index)
        await warming.gateway.client.warm(image)
        redis.client.flushall()
        both = await in_front(
            server, model, "connector", encoder=store | direct, namespace="stored"
        )
        reply = await both.agree([user(image, "What?")])
        assert reply["mmstitch"]["images"][0]["tier"] == "store"


async def test_evictions_and_resets_at_any_moment_change_no_answer(in_front, server, model):
    both = await in_front(server, model, "connector", encoder={"connector_port": free_ports()})
    choose = random.Random(0)
    chats = [[user(*choose.sample(IMAGES, 3), "Compare.")] for _ in range(8)]
    bodies = [{"messages": chat, "temperature": 0, "max_tokens": 4} for chat in chats]
    expected = [said(both.theirs(body)["choices"][0]) for body in bodies]

    async def ask_again_and_again(body, answer):
        for _ in range(12):
            assert said((await both.ours(body | fresh()))["choices"][0]) == answer

    resets = 0
    asking = asyncio.gather(*map(ask_again_and_again, bodies, expected))
    async with httpx.AsyncClient(base_url=server.url, trust_env=False) as http:
        while not asking.done():
            (await http.post("/reset_encoder_cache")).raise_for_status()
            resets += 1
            await asyncio.sleep(choose.uniform(0, 0.05))
    await asking
    assert resets > 10


async def test_the_connector_of_release_0_1_serves_this_gateway(in_front, model, redis, tmp_path):
    plugin = install_connector(tmp_path / "plugin", unpack_release(tmp_path / "source"))
    with with_connector(model, plugin, redis, pillow=False) as server:
        both = await in_front(server, model, "connector", encoder={"connector_port": free_ports()})
        await both.agree([user(IMAGES[0], "Compare", IMAGES[1])])
