"""A caller's uuid for an image is an alias for its hash."""

import pytest

from mmstitch import errors
from mmstitch_encoder import servicer as encoder_servicer
from mmstitch_gateway.core.request_files import RequestImage
from tests.support.pictures import png, sha256
from tests.support.services import as_caller, prepare

CAT, DOG = png(20, 9), png(9, 20)
NAME = "pets/ünï code {1}:*\n" * 20


async def hashes(core, *images, namespace="default"):
    prepared = await prepare(core, images, namespace=namespace)
    return [embedding.sha256 for embedding in prepared.embeddings]


async def test_a_uuid_means_the_image_that_last_came_with_it_on_any_gateway(services, tiny):
    tokenizer = (await services.tokenizer(tiny)).address
    encoders = [(await services.encoder(tiny)).address for _ in range(2)]
    one, two = [await services.core(tiny, tokenizer, encoders, backend="none") for _ in range(2)]
    alone = RequestImage(uuid=NAME)

    with pytest.raises(errors.UnknownImageError, match="send the bytes of: the uuid 'pets/"):
        await hashes(one, alone)
    assert await hashes(one, alone, RequestImage(CAT, uuid=NAME)) == [sha256(CAT)] * 2
    assert await hashes(two, alone) == [sha256(CAT)]
    assert await hashes(two, RequestImage(DOG, uuid=NAME)) == [sha256(DOG)]
    assert await hashes(one, alone) == [sha256(DOG)]

    with pytest.raises(errors.UnknownImageError):
        await hashes(one, alone, namespace="another")
    with pytest.raises(errors.UnknownImageError):  # it is no cache key, even if it looks like one
        await hashes(one, RequestImage(uuid=sha256(CAT)))
    with as_caller():
        await one.cache.evict([sha256(DOG)])
    with pytest.raises(errors.UnknownImageError, match="the uuid 'pets/"):
        await hashes(one, alone)


async def test_with_redis_a_uuid_outlives_the_encoder_and_an_outage_fails_no_upload(
    services, tiny, redis_server
):
    tokenizer = (await services.tokenizer(tiny)).address

    async def start():
        encoder = await services.encoder(tiny, redis_url=redis_server.url, cache_ttl_seconds=500)
        return encoder, await services.core(tiny, tokenizer, [encoder.address], backend="none")

    encoder, core = await start()
    await hashes(core, RequestImage(CAT, uuid=NAME))
    await encoder.stop()
    _, core = await start()
    assert await hashes(core, RequestImage(uuid=NAME)) == [sha256(CAT)]
    (key,) = redis_server.client.keys("*:alias:*")
    assert key.endswith(sha256(NAME.encode()).encode())
    assert 0 < redis_server.client.ttl(key) <= 500

    redis_server.client.set(key, "not a hash")
    assert await hashes(core, RequestImage(uuid=NAME)) == [sha256(CAT)]  # from memory

    redis_server.process.__exit__()
    assert await hashes(core, RequestImage(DOG, uuid="dog")) == [sha256(DOG)]
    assert await hashes(core, RequestImage(uuid="dog")) == [sha256(DOG)]


async def test_a_uuid_does_not_go_back_to_its_earlier_image_when_a_tier_missed_the_change(
    services, tiny, redis_server
):
    tokenizer = (await services.tokenizer(tiny)).address
    encoders = [await services.encoder(tiny, redis_url=redis_server.url) for _ in range(2)]
    one, two = [await services.core(tiny, tokenizer, [e.address], backend="none") for e in encoders]
    redis, alone = redis_server.client, RequestImage(uuid="frame")
    await hashes(one, RequestImage(DOG), RequestImage(CAT, uuid="frame"))
    await hashes(two, RequestImage(DOG), RequestImage(CAT))

    redis.config_set("maxmemory-policy", "noeviction")
    redis.config_set("maxmemory", 1)  # it now answers reads, and refuses writes
    await hashes(one, RequestImage(DOG, uuid="frame"))
    assert await hashes(one, alone) == [sha256(DOG)]
    redis.config_set("maxmemory", 0)
    assert [await hashes(one, alone), await hashes(two, alone)] == [[sha256(DOG)]] * 2

    await hashes(two, RequestImage(CAT, uuid="frame"))
    assert await hashes(one, alone) == [sha256(CAT)]
    redis.flushall()
    assert await hashes(one, alone) == [sha256(CAT)]


async def test_an_older_encoder_serves_the_bytes_and_is_sent_no_uuid(services, tiny, monkeypatch):
    monkeypatch.setattr(encoder_servicer, "ALIASES", "a feature that we do not know")
    core = await services.core(tiny, backend="none")
    assert await hashes(core, RequestImage(CAT, uuid="cat")) == [sha256(CAT)]
    with pytest.raises(errors.IncompatibleError, match="'aliases'; upgrade it"):
        await hashes(core, RequestImage(uuid="cat"))
