"""WarmBatch, through a real gateway and encoders: each image succeeds or fails alone."""

import asyncio

import pytest

from mmstitch import Dtype, Image, Size, errors
from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.cache.redis.tier import open_redis
from mmstitch.types.results import EmbeddingHeader
from mmstitch_encoder.cache.warming import WarmingWriter
from tests.support.pictures import png, sha256
from tests.support.processes import free_ports
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.relay import relay

IMAGES = [png(40 + 10 * seed, 30, seed) for seed in range(6)]
HASHES = [Image(sha256=sha256(image)) for image in IMAGES]


@pytest.fixture
def fleet(services, tiny, redis_server):
    async def start(more_encoders=(), **settings):
        encoders = [await services.encoder(tiny, redis_url=redis_server.url) for _ in range(2)]
        addresses = [*(encoder.address for encoder in encoders), *more_encoders]
        return (await services.gateway(tiny, encoders=addresses, backend="none", **settings)).client

    return start


def leave_room(redis, room_bytes):
    """One large key fills the rest, so that connections take little of the last tenth."""
    redis.setrange("filler", 40_000_000, "x")
    limit = int((redis.info()["used_memory"] + room_bytes) / 0.9)
    redis.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", limit)


def kinds(results):
    return [getattr(result, "reason", None) or result.tier for result in results]


async def test_each_image_is_encoded_once_and_gets_its_own_rows(fleet, reference, tower):
    client = await fleet(max_request_images=6)
    unknown = await client.warm_batch(HASHES)
    assert [error.hashes for error in unknown] == [(image.sha256,) for image in HASHES]
    results = await client.warm_batch([*IMAGES, IMAGES[0]])
    assert [report.sha256 for report in results] == list(map(sha256, [*IMAGES, IMAGES[0]]))
    assert kinds(results).count("miss") == tower.images_queued == len(IMAGES)
    assert kinds(await client.warm_batch(HASHES)) == ["redis"] * len(IMAGES)
    for image, embedding in zip(IMAGES, (await client.prepare("", HASHES)).embeddings, strict=True):
        assert relative_error(embedding.numpy(), reference.embedding(image)) < FLOAT32_PARITY


async def test_bad_images_fail_alone_and_the_gateways_own_limits_hold(fleet):
    client = await fleet(max_image_pixels=2500, max_image_side=100, max_image_bytes=20_000)
    expected = [
        (IMAGES[0], "miss"),
        (IMAGES[1][:500], "INVALID_IMAGE"),
        (Image(IMAGES[1], sha256(IMAGES[2])), "INVALID_IMAGE"),
        (Image(sha256="no hash"), "INVALID_REQUEST"),
        (png(60, 60), "--max-image-pixels"),
        (png(101, 10), "--max-image-side"),
        (IMAGES[1] + bytes(20_000), "--max-image-bytes"),
        (IMAGES[2], "miss"),
    ]
    results = await client.warm_batch([image for image, _ in expected])
    for (_, outcome), result, kind in zip(expected, results, kinds(results), strict=True):
        assert outcome in f"{kind} {result}"
    with pytest.raises(errors.LimitExceededError, match="at most 64 images"):
        await client.warm_batch(HASHES * 11)


async def test_a_key_of_another_type_is_a_miss_for_its_image_alone(fleet, redis_server):
    client = await fleet()
    await client.warm_batch(IMAGES)
    (key,) = redis_server.client.keys(f"*:{HASHES[2].sha256}")
    redis_server.client.set(key, "text")
    assert kinds(await client.warm_batch(IMAGES)) == ["redis"] * 2 + ["miss"] + ["redis"] * 3


async def test_a_full_redis_takes_what_fits_and_evicts_nothing(fleet, redis_server):
    client = await fleet()
    leave_room(redis_server.client, 700_000)
    results = kinds(await client.warm_batch([png(90, 90, seed) for seed in range(40)]))
    assert set(results) == {"miss", "CACHE_FULL"}
    assert results.count("miss") == redis_server.client.dbsize() - 1
    assert redis_server.client.info()["evicted_keys"] == 0


async def test_encoders_that_fill_the_last_room_at_once_evict_nothing(redis_server):
    tiers = [open_redis(redis_server.settings) for _ in range(8)]
    writers = list(map(WarmingWriter, tiers))

    def write(number):
        key = Key("default", "tower", f"{number:064x}")
        header = EmbeddingHeader(key.sha256, Size(1, 1), Dtype.FLOAT32, (25, 1000), str(key))
        entry = Entry(EntryHeader(header), memoryview(bytes(header.byte_count)))
        return writers[number % len(writers)].write(key, entry, allow_eviction=False)

    leave_room(redis_server.client, 5_000_000)
    results = await asyncio.gather(*map(write, range(128)), return_exceptions=True)
    for tier in tiers:
        await tier.close()
    assert redis_server.client.info()["evicted_keys"] == 0
    assert set(map(type, results)) == {type(None), errors.CacheFullError}


async def test_the_images_of_an_encoder_that_is_down_go_to_the_others(fleet):
    client = await fleet(more_encoders=[f"127.0.0.1:{free_ports()}" for _ in range(4)])
    assert kinds(await client.warm_batch(IMAGES)) == ["miss"] * len(IMAGES)


async def test_a_file_that_ends_encoders_ends_two_and_its_batch_is_warmed(
    services, tiny, redis_server
):
    encoder, deaths = await services.encoder(tiny, redis_url=redis_server.url), []

    async def die_on_a_large_upload(count):
        if count > 2**21:
            deaths.append(count)
            raise ConnectionError

    relays = [relay(encoder.port, die_on_a_large_upload) for _ in range(3)]
    ports = await asyncio.gather(*map(services.enter_async_context, relays))
    addresses = [f"127.0.0.1:{port}" for port in ports]
    client = (await services.gateway(tiny, encoders=addresses, backend="none")).client
    culprit, *others = await client.warm_batch([IMAGES[0] + bytes(3 * 2**20), *IMAGES])
    assert "two encoders died" in str(culprit)
    assert len(deaths) == 2
    assert [report.sha256 for report in others] == list(map(sha256, IMAGES))
