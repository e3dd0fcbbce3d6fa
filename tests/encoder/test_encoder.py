import asyncio

import pytest

from mmstitch import Image
from mmstitch.errors import InvalidImageError, OverloadedError, UnknownImageError
from mmstitch.images.intake import inspect
from mmstitch.settings import EncoderSettings, Limits
from mmstitch_encoder.encoder import Encoder
from tests.support.pictures import png, sha256
from tests.support.processes import free_ports
from tests.support.services import Embedder, eventually

IMAGE = png(90, 90)  # 10 pieces of 64 tokens, and 20,480 bytes of rows


@pytest.fixture
async def start(tiny, tower):
    encoders = []

    def start(**settings):
        settings = EncoderSettings(model=str(tiny), port=1, **settings)
        encoders.append(Encoder(Embedder(tiny, batch_tokens=64).pipeline, settings))
        return encoders[-1]

    yield start
    for encoder in encoders:
        await encoder.cache.close()


async def embed(encoder, data=IMAGE, namespace="default"):
    return await encoder.embed(namespace, sha256(data), inspect(Image(data), Limits()).upload)


async def source(encoder, data=IMAGE, **options):
    return (await embed(encoder, data, **options))[1].cache


async def test_simultaneous_requests_share_one_decode_and_one_encode(
    start, redis_server, tower, decodes
):
    encoder = start(redis_url=redis_server.url)
    results = await asyncio.gather(*(embed(encoder) for _ in range(16)))
    assert sorted(report.cache for _, report in results) == ["joined"] * 15 + ["miss"]
    assert sum(report.pieces_encoded for _, report in results) == tower.pieces == 10
    assert len({embedding.data for embedding, _ in results}) == len(decodes) == 1


async def test_an_encode_outlives_the_caller_that_began_it_while_another_waits(start, tower):
    encoder = start()
    with tower.held():
        first = asyncio.create_task(embed(encoder))
        await eventually(lambda: tower.batches)
        assert await encoder.lookup("default", [sha256(IMAGE)]) == {sha256(IMAGE): (90, 90)}
        second = asyncio.create_task(encoder.embed("default", sha256(IMAGE), None))
        await asyncio.sleep(0)
        first.cancel()
    assert (await second)[1].cache == "joined"
    assert tower.pieces == 10


async def test_an_encode_that_nobody_waits_for_is_dropped(start, tower):
    encoder = start()
    with tower.held():
        only = asyncio.create_task(embed(encoder))
        await eventually(lambda: tower.batches)
        only.cancel()
        await asyncio.wait([only])
    assert await source(encoder) == "miss"
    assert tower.pieces == 1 + 10


async def test_a_full_queue_refuses_new_images_and_still_serves_hits(start, tower):
    encoder = start(max_queue_tokens=640)
    await embed(encoder)
    with tower.held():
        running = asyncio.create_task(embed(encoder, png(90, 90, seed=1)))
        await eventually(lambda: tower.pieces > 10)
        with pytest.raises(OverloadedError, match="--max-queue-tokens"):
            await embed(encoder, png(90, 90, seed=2))
        assert await source(encoder) == "memory"
    await running
    assert await source(encoder, png(90, 90, seed=2)) == "miss"


async def test_a_broken_file_fails_alone_and_is_not_cached(start):
    encoder, broken = start(), IMAGE[:-2000]
    bad, good = await asyncio.gather(
        embed(encoder, broken), source(encoder), return_exceptions=True
    )
    assert (type(bad), good) == (InvalidImageError, "miss")
    with pytest.raises(UnknownImageError):
        await encoder.embed("default", sha256(broken), None)


async def test_memory_holds_no_more_than_its_size(start):
    encoder, (a, b, c) = start(memory_cache_bytes=2 * 20480), (png(90, 90, s) for s in range(3))
    sources = [await source(encoder, image) for image in (a, b, a, c, a, b)]
    assert sources == ["miss", "miss", "memory", "miss", "memory", "miss"]


async def test_namespaces_do_not_share_entries(start):
    encoder = start()
    assert [await source(encoder, namespace=n) for n in "aba"] == ["miss", "miss", "memory"]


async def test_an_entry_is_one_redis_hash_that_expires_and_serves_another_encoder(
    start, redis_server
):
    first = start(redis_url=redis_server.url, cache_ttl_seconds=500)
    embedding, _ = await embed(first)
    await first.cache.close()
    redis, key = redis_server.client, embedding.cache_key
    assert (redis.keys(), redis.type(key)) == ([key.encode()], b"hash")
    assert 0 < redis.ttl(key) <= 500

    second = start(redis_url=redis_server.url, cache_ttl_seconds=9000)
    again, report = await second.embed("default", sha256(IMAGE), None)
    assert (again, report.cache, await source(second)) == (embedding, "redis", "memory")
    assert redis.ttl(key) > 500


@pytest.mark.parametrize(
    "damage",
    [
        lambda redis, key: redis.hset(key, "0", b"\0" * 20480),
        lambda redis, key: redis.hdel(key, "header"),
        lambda redis, key: redis.set(key, "a string"),
    ],
)
async def test_a_corrupt_entry_is_a_miss_that_is_counted_and_replaced(start, redis_server, damage):
    first, second, third = (start(redis_url=redis_server.url) for _ in range(3))
    embedding, _ = await embed(first)
    await first.cache.close()
    damage(redis_server.client, embedding.cache_key)

    again, report = await embed(second)
    assert (again, report.cache, second.cache.corrupt_entries) == (embedding, "miss", 1)
    await second.cache.close()
    assert await source(third) == "redis"


async def test_without_its_redis_an_encoder_serves_from_memory(start):
    encoder = start(redis_url=f"redis://127.0.0.1:{free_ports()}")
    assert [await source(encoder), await source(encoder)] == ["miss", "memory"]
