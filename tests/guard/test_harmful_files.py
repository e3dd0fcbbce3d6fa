"""A file that crashes its reader, or is costly to read, fails alone."""

import asyncio
import sys

import grpc
import pytest

from mmstitch import errors
from mmstitch.runtime.rpc.channels import translate_rpc_errors
from mmstitch.v1 import tokenizer_pb2, tokenizer_pb2_grpc
from mmstitch_gateway.replicas.ranking import rank
from tests.support import harmful
from tests.support.pictures import png, sha256
from tests.support.processes import PATIENCE_SECONDS, free_ports
from tests.support.relay import relay
from tests.support.services import eventually

IMAGE = png(90, 40)
LARGE = IMAGE + bytes(3 * 2**20)
KEYS = {"api_keys": "a:key-a,b:key-b", "backend": "none"}


@pytest.mark.parametrize("marker", [harmful.IN_HEADER, harmful.IN_DECODE])
async def test_a_crashing_file_is_named_and_then_refused_unread_in_its_namespace_alone(
    crashes, services, tiny, tenants, marker
):
    encoders = [(await services.encoder(tiny)).address for _ in range(3)]
    a, b = await tenants(await services.gateway(tiny, encoders=encoders, **KEYS))
    file = IMAGE + marker
    for client, crashes_so_far in [(a, 2), (a, 2), (b, 4)]:
        with pytest.raises(errors.InvalidImageError, match=f"image 2: .*crashed.*{sha256(file)}"):
            await client.prepare("What?", [IMAGE, file])
        assert crashes() == crashes_so_far
    assert (await a.prepare("What?", [png(40, 90)])).embeddings


async def test_a_tokenizer_that_is_sent_a_crashing_file_goes_on(crashes, services, tiny):
    async with grpc.aio.insecure_channel((await services.tokenizer(tiny)).address) as channel:

        async def tokenize(file):
            request = tokenizer_pb2.TokenizeRequest(
                prompt={"text": "<image>"}, images=[{"data": file}]
            )
            with translate_rpc_errors("it"):
                return await tokenizer_pb2_grpc.TokenizerServiceStub(channel).Tokenize(request)

        with pytest.raises(errors.InvalidImageError, match=r"image 1: .*crashed"):
            await tokenize(IMAGE + harmful.IN_HEADER)
        assert (await tokenize(IMAGE)).prompt.token_ids


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit on memory")
@pytest.mark.parametrize("build", harmful.COSTLY, ids=lambda build: build.__name__)
async def test_the_default_limits_refuse_a_costly_file_by_name(services, tiny, build):
    client = (await services.gateway(tiny, backend="none")).client
    file = await asyncio.to_thread(build)
    with pytest.raises(errors.LimitExceededError, match=f"image 1: .*{harmful.COSTLY[build]}"):
        await client.prepare("What?", [file])
    assert (await client.prepare("What?", [IMAGE])).embeddings


@pytest.mark.parametrize("marker", [harmful.HOLD_IN_HEADER, harmful.HOLD_IN_DECODE])
async def test_other_requests_go_on_while_a_file_holds_its_worker(
    crashes, services, tiny, tmp_path, marker
):
    encoder = await services.encoder(tiny, max_decode_seconds=600)
    gateway = await services.gateway(
        tiny, None, [encoder.address], backend="none", max_header_seconds=600
    )
    held = asyncio.create_task(gateway.client.prepare("What?", [IMAGE + marker]))
    try:
        await eventually((tmp_path / "held").exists)
        async with asyncio.timeout(PATIENCE_SECONDS):
            assert (await gateway.client.prepare("What?", [png(20, 9)])).embeddings
        assert not held.done()
    finally:
        (tmp_path / "released").touch()
    assert (await held).embeddings


async def test_after_two_encoders_have_died_under_a_file_no_third_gets_it(services, tiny, tenants):
    encoder, deaths = await services.encoder(tiny), []

    async def die_on_a_large_upload(count):
        if count > 2**21:
            deaths.append(count)
            raise ConnectionError

    ports = [
        await services.enter_async_context(relay(encoder.port, die_on_a_large_upload))
        for _ in range(3)
    ]
    gateway = await services.gateway(tiny, encoders=[f"127.0.0.1:{p}" for p in ports], **KEYS)
    a, b = await tenants(gateway)
    for client, deaths_so_far in [(a, 2), (a, 2), (b, 4)]:
        with pytest.raises(errors.InvalidImageError, match=f"two encoders died.*{sha256(LARGE)}"):
            await client.prepare("What?", [LARGE])
        assert len(deaths) == deaths_so_far
    assert (await a.prepare("What?", [IMAGE])).embeddings


async def test_encoders_that_are_down_or_full_do_not_count_as_deaths(services, tiny, tower):
    async def die_on_a_large_upload(count):
        if count > 2**21:
            raise ConnectionError

    full = await services.encoder(tiny, max_open_requests=1)
    sound = await services.encoder(tiny)
    dying = await services.enter_async_context(relay(sound.port, die_on_a_large_upload))
    addresses = [f"127.0.0.1:{port}" for port in (free_ports(), free_ports(), full.port, dying)]
    addresses.append(sound.address)
    files = (LARGE + b"%d" % number for number in range(999))
    file = next(file for file in files if rank(sha256(file), addresses)[-1] == sound.address)
    client = (await services.gateway(tiny, encoders=addresses, backend="none")).client
    filler = (await services.gateway(tiny, encoders=[full.address], backend="none")).client
    with tower.held():
        tasks = []
        for caller, image in [(filler, IMAGE), (client, file)]:
            tasks.append(asyncio.create_task(caller.prepare("", [image])))
            await eventually(lambda: len(tower.batches) == len(tasks) or tasks[-1].done())
    assert all(prepared.embeddings for prepared in await asyncio.gather(*tasks))


async def test_another_tenants_images_are_not_blamed_with_the_file_that_ends_their_encoders(
    services, tiny, tenants, tower
):
    async def die_on_a_large_upload(count):
        if count > 2**21:
            raise ConnectionError

    addresses = []
    for _ in range(2):
        encoder = await services.encoder(tiny)
        port = await services.enter_async_context(relay(encoder.port, die_on_a_large_upload))
        addresses.append(f"127.0.0.1:{port}")
    a, b = await tenants(await services.gateway(tiny, encoders=addresses, **KEYS))
    owner = rank(sha256(LARGE), addresses)[0]
    images = (png(20, 4, seed) for seed in range(99))
    images = [image for image in images if rank(sha256(image), addresses)[0] == owner][:8]
    with tower.held():
        bystanders = [asyncio.create_task(b.prepare("", [image])) for image in images]
        await eventually(lambda: tower.images_queued == len(images))
        culprit = asyncio.create_task(a.prepare("", [LARGE]))
        await eventually(lambda: tower.images_queued > len(images) or culprit.done())
        await asyncio.wait([culprit], timeout=1)  # long enough to end the second, if it could
    with pytest.raises(errors.InvalidImageError, match="two encoders died"):
        await culprit
    assert all(prepared.embeddings for prepared in await asyncio.gather(*bystanders))
