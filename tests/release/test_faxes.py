"""Release 0.1 cached a fax with oblong pixels. Today's client and `warm` get its entry replaced."""

import asyncio
import json

import grpc
import pytest

from mmstitch import Image, Size
from mmstitch.v1 import encoder_pb2, encoder_pb2_grpc
from tests.support.pictures import as_file, picture, sha256
from tests.support.processes import RedisServer, run
from tests.support.release import Release

FAXES = [as_file(picture(90, 40, seed), "TIFF", dpi=(204, 102)) for seed in range(3)]
STORED, SQUARE = Size(90, 40), Size(90, 80)


@pytest.fixture
def old_cache(tiny, redis_program, tmp_path):
    release = Release(tmp_path / "release")
    with RedisServer(redis_program) as redis, release.processes() as old:
        yield redis, old.encoder(tiny, redis).ready()


async def test_a_fax_that_release_0_1_cached_is_encoded_again(services, tiny, old_cache, tmp_path):
    redis, old_encoder = old_cache
    async with grpc.aio.insecure_channel(old_encoder.address) as channel:
        for fax in FAXES:
            request = encoder_pb2.EncoderServiceWarmRequest(image={"data": fax})
            await encoder_pb2_grpc.EncoderServiceStub(channel).Warm(request)
    encoder = await services.encoder(tiny, redis_url=redis.url)
    gateway = await services.gateway(tiny, encoders=[encoder.address], backend="none")

    async def cached_sizes():
        statuses = await gateway.client.lookup([Image(sha256=sha256(fax)) for fax in FAXES])
        return [status.size for status in statuses]

    assert await cached_sizes() == [STORED] * 3
    assert (await gateway.client.prepare("", FAXES[:1])).embeddings[0].image_size == SQUARE
    assert (await gateway.client.warm(FAXES[1])).tier == "miss"
    (tmp_path / "fax.tif").write_bytes(FAXES[2])
    command = ("warm", "--gateway", gateway.address, "--json", tmp_path / "fax.tif")
    assert json.loads((await asyncio.to_thread(run, *command)).stdout)["encoded"] == 1
    assert await cached_sizes() == [SQUARE] * 3
