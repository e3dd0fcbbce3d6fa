"""The connector fetches a new entry from its encoder, while Redis does not have it."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import uvloop

from mmstitch.cache import direct
from mmstitch.cache.direct import DirectSource
from mmstitch.cache.memory import MemoryTier
from mmstitch.cache.references import Reference
from mmstitch.memory.arena import allocate_on_heap
from mmstitch.runtime.rpc.channels import open_channel
from mmstitch_encoder.cache.tiered import TieredCache
from mmstitch_encoder.direct_server import DirectServer
from mmstitch_gateway.peers.encoder import EncoderPeer
from mmstitch_vllm.reader import Reader
from tests.support.certificates import issue
from tests.support.entries import item
from tests.support.pictures import png, sha256
from tests.support.processes import free_ports
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.relay import relay
from tests.support.services import eventually, open_model

IMAGE = png(90, 40)


@pytest.fixture
async def encoder(services, tiny, redis_server):
    """It has IMAGE in its memory, and Redis is empty."""
    started = await services.encoder(tiny, redis_url=redis_server.url, connector_port=free_ports())
    peer = EncoderPeer(started.address, open_channel(started.address), open_model(tiny).identity)
    services.push_async_callback(peer.close)
    await peer.check()

    async def store(image, allow_direct=True):
        stored, _ = await peer.get_reference("", sha256(image), image, allow_direct)
        return stored

    await store(IMAGE, allow_direct=False)
    await eventually(lambda: redis_server.client.dbsize() == 8)  # the image and its tiles
    redis_server.client.flushall()
    return SimpleNamespace(store=store)


@pytest.fixture
def read(redis_server):
    """The rows of a stored embedding, as the connector reads them."""
    with closing(Reader(redis_server.settings)) as reader:

        async def read(stored, source):
            rows = np.zeros(stored.shape, np.float32)
            reading = reader.read(Reference.to(stored, 0), source, rows.data.cast("B"))
            await asyncio.wrap_future(reading)
            return rows

        yield read


async def fetch(source, key, size):
    """The entry's bytes, or None if the encoder sends none."""
    buffer = bytearray(size)
    was_sent = await asyncio.to_thread(direct.fetch, source, key, memoryview(buffer), 60, 60)
    return buffer if was_sent else None


async def test_the_references_rows_arrive_though_redis_takes_no_write(
    encoder, read, redis_server, reference
):
    redis_server.client.config_set("maxmemory", 1)
    for image in (IMAGE, png(30, 70)):  # one in the encoder's memory, and a new one
        stored = await encoder.store(image)
        rows = await read(stored, stored.direct)
        assert relative_error(rows, reference.embedding(image)) < FLOAT32_PARITY
    assert redis_server.client.dbsize() == 0


async def test_an_entry_that_redis_has_is_not_offered(encoder, redis_server):
    offered = await encoder.store(IMAGE)
    await eventually(lambda: redis_server.client.exists(offered.cache_key))
    assert offered.direct
    assert (await encoder.store(IMAGE)).direct is None


async def test_a_token_opens_its_own_key_alone(encoder):
    ours, other = await encoder.store(IMAGE), await encoder.store(png(30, 70))
    assert await fetch(ours.direct, ours.cache_key, ours.byte_count)
    for token in (other.direct.token, "0" * 64, "", "é", "two words"):
        source = ours.direct.model_copy(update={"token": token})
        assert await fetch(source, ours.cache_key, ours.byte_count) is None


async def test_with_the_port_out_of_reach_the_rows_come_from_redis(encoder, read, reference):
    stored = await encoder.store(IMAGE)
    rows = await read(stored, stored.direct.model_copy(update={"port": free_ports()}))
    assert relative_error(rows, reference.embedding(IMAGE)) < FLOAT32_PARITY


async def test_with_the_fetch_cut_short_the_rows_come_from_redis(encoder, read, reference):
    async def cut(count):
        if count > 1000:
            raise ConnectionError

    stored = await encoder.store(IMAGE)
    async with relay(stored.direct.port, cut) as port:
        rows = await read(stored, stored.direct.model_copy(update={"port": port}))
    assert relative_error(rows, reference.embedding(IMAGE)) < FLOAT32_PARITY


async def test_the_port_is_not_opened_under_tls(services, tiny, tmp_path):
    files, port = issue(tmp_path, "localhost"), free_ports()
    await services.encoder(tiny, connector_port=port, tls_cert=files.cert, tls_key=files.key)
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection("127.0.0.1", port)


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_large_entry_arrives_whole_for_several_readers_at_once(new_loop):
    key, entry = item(0, 20 * 2**20 + 64)

    async def fetch_several():
        memory = MemoryTier(2**30, lambda _: 600)
        await memory.put(key, entry)
        server = DirectServer(TieredCache(memory, None, 0, allocate_on_heap), free_ports(), 60)
        source = DirectSource(host="127.0.0.1", port=server.port, token=server.token_for(str(key)))
        async with server.serving("127.0.0.1"):
            with pytest.raises(ConnectionError, match="checksum"):
                await fetch(source, str(key), len(entry.data) - 64)
            return await asyncio.gather(*(fetch(source, str(key), len(entry.data)) for _ in "abc"))

    problems = []
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: problems.append(context))
        assert all(data == entry.data for data in runner.run(fetch_several()))
    assert problems == []
