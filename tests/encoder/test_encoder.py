import asyncio
from dataclasses import replace
from functools import partial

import pytest
from cachetools import TLRUCache
from PIL import Image as Pillow

from mmstitch import Image, Size
from mmstitch.cache import memory
from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.cache.redis.fields import pack
from mmstitch.errors import InvalidImageError, NotStoredError, OverloadedError, UnknownImageError
from mmstitch.media.intake import inspect
from mmstitch.runtime.priority import Priority
from mmstitch.settings import EncoderSettings, Limits
from mmstitch_encoder.cache.policy import WritePolicy
from mmstitch_encoder.encoder import Encoder
from tests.support.pictures import as_file, png, sha256
from tests.support.processes import PATIENCE_SECONDS, free_ports
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import Embedder, eventually

IMAGE = png(90, 90)  # 10 pieces of 64 tokens, and 20,480 bytes of rows


@pytest.fixture
async def start(tiny, tower):
    encoders = []

    def start(**settings):
        defaults = {"tile_ttl_seconds": 0, "redis_timeout_seconds": PATIENCE_SECONDS}
        settings = EncoderSettings.load(model=str(tiny), port=1, **defaults | settings)
        encoders.append(Encoder(Embedder(tiny, batch_tokens=64).pipeline, settings))
        return encoders[-1]

    yield start
    for encoder in encoders:
        await encoder.cache.close()


async def ask(encoder, policy, data=IMAGE, namespace="default", has_file=True):
    async def fetch_upload():
        return upload(data) if has_file else None

    variant = encoder.pipeline.model.variants.fleet
    return await encoder.get_or_encode(key(encoder, data, namespace), variant, policy, fetch_upload)


async def embed(encoder, data=IMAGE, **options):
    result = await ask(encoder, WritePolicy.RETURN_ROWS, data, **options)
    return result.header.with_data(bytes(result.rows)), result.report


async def warm(encoder, data=IMAGE, **options):
    return (await ask(encoder, WritePolicy.WARM, data, **options)).report


async def entries_in_memory(encoder):
    return (await encoder.cache.memory.usage()).entries


def key(encoder, data=IMAGE, namespace="default"):
    return Key(namespace, encoder.pipeline.fingerprint, sha256(data))


def upload(data):
    return inspect(Image(data), Limits())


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
        assert (
            await encoder.finder.lookup(
                key(encoder), encoder.pipeline.model.variants.fleet, None, False
            )
        ).size == (90, 90)
        second = asyncio.create_task(embed(encoder, has_file=False))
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
        await embed(encoder, broken, has_file=False)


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
    redis, name = redis_server.client, embedding.cache_key
    assert (redis.keys(), redis.type(name)) == ([name.encode()], b"hash")
    assert 0 < redis.ttl(name) <= 500

    second = start(redis_url=redis_server.url, cache_ttl_seconds=9000)
    again, report = await embed(second, has_file=False)
    assert (again, report.cache, await source(second)) == (embedding, "redis", "memory")
    assert redis.ttl(name) > 500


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


async def test_a_limit_that_the_largest_entry_may_not_pass_is_named_at_start_up(
    start, redis_server, caplog
):
    start(redis_url=redis_server.url)
    assert "may not reach Redis" not in caplog.text
    start(redis_url=redis_server.url, max_pending_write_bytes=1000)
    assert caplog.messages[-1].endswith("raise --max-pending-write-bytes")


async def test_a_sound_entry_of_the_wrong_shape_is_a_miss(start, redis_server):
    embedding, _ = await embed(start())
    halved = replace(embedding, shape=(80, 32), data=embedding.data[:10240])
    entry = Entry(EntryHeader(halved), memoryview(halved.data))
    redis_server.client.hset(embedding.cache_key, mapping=pack(entry))
    encoder = start(redis_url=redis_server.url)
    assert ((await embed(encoder))[0], encoder.cache.corrupt_entries) == (embedding, 1)


async def test_entries_leave_memory_with_age_and_tiles_first(start, monkeypatch):
    now = 0
    monkeypatch.setattr(memory, "TLRUCache", partial(TLRUCache, timer=lambda: now))
    encoder = start(memory_cache_ttl_seconds=200, tile_ttl_seconds=100)
    await embed(encoder)
    assert await entries_in_memory(encoder) == 11
    now = 101
    assert await entries_in_memory(encoder) == 1
    now = 201
    assert await entries_in_memory(encoder) == 0
    assert await source(encoder) == "miss"


async def test_equal_tiles_of_one_image_are_encoded_once(start, tower, reference):
    blank = as_file(Pillow.new("RGB", (90, 90), "white"))
    embedding, report = await embed(start(tile_ttl_seconds=60), blank)
    assert (report.pieces, report.pieces_encoded, tower.pieces) == (10, 1, 1)
    assert relative_error(embedding.numpy(), reference.embedding(blank)) < FLOAT32_PARITY


async def test_warming_writes_one_entry_to_redis_and_nothing_to_memory(start, redis_server):
    encoder = start(redis_url=redis_server.url, tile_ttl_seconds=60)
    assert (await warm(encoder)).cache == "miss"
    assert redis_server.client.keys() == [str(key(encoder)).encode()]
    assert await entries_in_memory(encoder) == 0
    assert [(await warm(encoder)).cache, await source(encoder)] == ["redis", "redis"]


async def test_warming_copies_what_only_memory_has(start, redis_server, tower):
    encoder = start(redis_url=redis_server.url)
    await embed(encoder)
    await eventually(redis_server.client.dbsize)
    redis_server.client.flushall()
    assert (await warm(encoder, has_file=False)).cache == "memory"
    assert (redis_server.client.dbsize(), tower.pieces) == (1, 10)


async def test_a_live_request_that_joins_warming_takes_it_past_other_warming(
    start, redis_server, tower
):
    encoder = start(redis_url=redis_server.url)
    first, second = png(90, 90, seed=1), png(90, 90, seed=2)
    with tower.held():
        ahead = asyncio.create_task(warm(encoder, first))
        await eventually(lambda: tower.batches)
        behind = asyncio.create_task(warm(encoder, second))
        await eventually(lambda: encoder.pipeline.batcher.waiting == 2)
        live = asyncio.create_task(source(encoder, second))
        await asyncio.sleep(0)
    await asyncio.gather(ahead, behind)
    assert (await live, await source(encoder, second)) == ("joined", "memory")
    layout = encoder.pipeline.model.family.geometry.layout(Size(90, 90))
    wanted = await encoder.pipeline.split(upload(second), layout, Priority())
    ran = [piece for (piece,) in tower.batches]
    assert len(ran) == 20
    assert all(a.pixels.equal(b.pixels) for a, b in zip(ran[1:11], wanted, strict=True))


async def test_warming_leaves_most_of_the_queue_to_live_requests(start, redis_server, tower):
    encoder = start(redis_url=redis_server.url, max_queue_tokens=4 * 640)
    with tower.held():
        tasks = [asyncio.create_task(warm(encoder))]
        await eventually(lambda: tower.batches)
        with pytest.raises(OverloadedError):
            await warm(encoder, png(90, 90, seed=1))
        tasks += [asyncio.create_task(embed(encoder, png(90, 90, seed))) for seed in (2, 3, 4)]
        await eventually(lambda: encoder.pipeline.batcher.waiting == 4)
    await asyncio.gather(*tasks)


async def test_an_entry_that_redis_refuses_is_not_warmed(start, redis_server):
    redis_server.client.execute_command("ACL", "SETUSER", "default", "-hset")
    with pytest.raises(NotStoredError, match="hset"):
        await warm(start(redis_url=redis_server.url))


async def test_staggered_warming_calls_encode_an_image_once(start, redis_server, tower):
    encoder = start(redis_url=redis_server.url)

    async def later(image, delay):
        await asyncio.sleep(delay)
        return (await warm(encoder, image)).cache

    for seed in range(20):
        sources = await asyncio.gather(*(later(png(9, 2, seed), step / 1000) for step in range(40)))
        assert sources.count("miss") == 1
