"""An entry that an earlier release read at another size is a miss, and is replaced."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mmstitch import Size
from mmstitch.cache.entry import Entry
from mmstitch.cache.files.tier import FileTier
from mmstitch.cache.keys import Key
from mmstitch.cache.redis.tier import open_redis
from mmstitch.errors import InvalidImageError
from mmstitch_gateway.core.request_files import RequestImage
from tests.support.pictures import png, sha256
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import as_caller, eventually, prepare

SIZE = Size(90, 80)
IMAGE, SQUEEZED = png(*SIZE, seed=411), png(90, 40, seed=411)
HASH = sha256(IMAGE)


@pytest.fixture
async def fleet(services, tiny, redis_server, tmp_path):
    """Every tier has the rows of SQUEEZED under the hash of IMAGE."""
    settings = {"redis_url": redis_server.url, "store_url": str(tmp_path)}

    async def start(**settings):
        encoder = await services.encoder(tiny, **settings)
        return await services.core(tiny, encoders=[encoder.address], backend="none")

    core = await start(**settings)
    redis = open_redis(redis_server.settings)
    services.push_async_callback(redis.close)
    with as_caller():
        stored, _ = await core.cache.get_reference(sha256(SQUEEZED), SQUEEZED, None, False)
        other = await redis.get(Key.parse(stored.cache_key))
        key = replace(Key.parse(stored.cache_key), sha256=HASH)
        embedding = replace(other.header.embedding, sha256=HASH, cache_key=str(key))
        await redis.put(key, Entry(replace(other.header, embedding=embedding), other.data))
        await core.cache.warm(HASH, None, allow_eviction=False)
        await core.cache.get_embedding(HASH, None)

    async def has_new_size_everywhere():
        others = [await start(**{name: value}) for name, value in settings.items()]
        for reader in (core, *others):

            async def has_it(reader=reader):
                with as_caller():
                    return (await reader.cache.lookup(HASH)).size == SIZE

            await eventually(has_it)
        return True

    return SimpleNamespace(core=core, has_new_size_everywhere=has_new_size_everywhere)


async def test_requests_with_the_file_get_its_rows_from_one_encode(fleet, reference):
    requests = [prepare(fleet.core, [RequestImage(IMAGE)]) for _ in range(4)]
    results = await asyncio.gather(*requests)
    assert [result.images[0].tier for result in results].count("miss") == 1
    for result in results:
        rows = result.embeddings[0].numpy()
        assert relative_error(rows, reference.embedding(IMAGE)) < FLOAT32_PARITY
    assert await fleet.has_new_size_everywhere()


@pytest.mark.parametrize("is_late", ["the removal", "its reply"])
async def test_a_slow_removal_by_one_request_does_not_lose_anothers_new_entry(
    fleet, monkeypatch, is_late
):
    remove, delays = FileTier.remove, iter([1])

    async def first_is_slow(tier, key):
        seconds = next(delays, 0)
        await asyncio.sleep(seconds if is_late == "the removal" else 0)
        was_there = await remove(tier, key)
        await asyncio.sleep(seconds if is_late == "its reply" else 0)
        return was_there

    monkeypatch.setattr(FileTier, "remove", first_is_slow)
    await asyncio.gather(*(prepare(fleet.core, [RequestImage(IMAGE)]) for _ in range(4)))
    assert await fleet.has_new_size_everywhere()


async def test_the_connector_is_sent_to_the_new_entry(fleet):
    with as_caller():
        stored, report = await fleet.core.cache.get_reference(HASH, IMAGE, None, False, size=SIZE)
    assert (stored.image_size, report.tier) == (SIZE, "miss")
    assert await fleet.has_new_size_everywhere()


async def test_warming_the_file_replaces_it(fleet):
    with as_caller():
        assert (await fleet.core.cache.warm(HASH, IMAGE, allow_eviction=False)).tier == "miss"
    assert await fleet.has_new_size_everywhere()


async def test_a_size_that_comes_without_the_file_removes_nothing(fleet):
    with pytest.raises(InvalidImageError, match="displayed at 90x40, not 90x80"):
        await prepare(fleet.core, [RequestImage(sha256=HASH, size=SIZE)])
    with as_caller():
        status = await fleet.core.cache.lookup(HASH, always_ask_redis=True)
    assert (status.in_memory, status.in_redis, status.in_store) == (True, True, True)
