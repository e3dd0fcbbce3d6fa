"""Large entries on a slow link to a real Redis."""

import asyncio

import pytest

from mmstitch.cache.redis.clients import connect
from mmstitch.cache.redis.tier import RedisTier
from mmstitch.cache.tier import TierError
from mmstitch_encoder.cache.warming import WarmingWriter
from mmstitch_encoder.cache.writer import BackgroundWriter
from tests.support.entries import item
from tests.support.relay import relay
from tests.support.services import eventually

MIB = 2**20


class Link:
    """While it is not open, a connection stalls after its first two mebibytes."""

    def __init__(self):
        self.open = asyncio.Event()
        self.stalls = 0

    async def __call__(self, count):
        if count > 2 * MIB and not self.open.is_set():
            self.stalls += 1
            await self.open.wait()


@pytest.fixture
def link():
    return Link()


@pytest.fixture
async def open_tier(redis_server, link):
    """A tier behind the link, or one beside it."""
    tiers = []
    async with relay(redis_server.port, link) as port:

        def open_tier(timeout=60, is_slow=True):
            url = f"redis://127.0.0.1:{port}" if is_slow else redis_server.url
            tiers.append(RedisTier(connect(url, None, timeout), timeout))
            return tiers[-1]

        yield open_tier
        for tier in tiers:
            await tier.close()


@pytest.mark.parametrize("operation", ["get", "put"])
async def test_one_slow_entry_fails_alone(open_tier, operation):
    (key, entry), (small_key, small) = item(1, 3 * MIB), item(2)
    tier, beside = open_tier(timeout=1), open_tier(is_slow=False)
    await beside.put(key, entry)
    await beside.put(small_key, small)
    slow = tier.get(key) if operation == "get" else tier.put(key, item(3, 3 * MIB)[1])
    with pytest.raises(TierError, match="no answer in time"):
        await slow
    assert (await tier.get(small_key), tier.errors) == (small, 1)
    assert await beside.get(key) == entry


async def test_three_slow_entries_in_a_row_trip_the_breaker(open_tier):
    tier = open_tier(timeout=1)
    writes = (tier.put(*item(seed, 3 * MIB)) for seed in range(3))
    failures = await asyncio.gather(*writes, return_exceptions=True)
    assert list(map(type, failures)) == [TierError] * 3
    with pytest.raises(TierError, match="Redis is unavailable"):
        await tier.get(item(9)[0])


async def test_one_slow_entry_that_is_tried_again_and_again_still_fails_alone(open_tier):
    tier = open_tier(timeout=1)
    writes = (tier.put(*item(1, 3 * MIB)) for _ in range(4))
    failures = await asyncio.gather(*writes, return_exceptions=True)
    assert list(map(type, failures)) == [TierError] * 4
    assert await tier.get(item(9)[0]) is None


async def test_a_live_read_does_not_wait_behind_warming(open_tier, link):
    tier, (key, entry) = open_tier(timeout=600), item(0, 3 * MIB // 2)
    await open_tier(is_slow=False).put(key, entry)
    warming = WarmingWriter(tier)
    writes = (warming.write(*item(seed, 3 * MIB), allow_eviction=True) for seed in range(1, 13))
    written = asyncio.gather(*writes)
    try:
        await eventually(lambda: link.stalls >= 2)
        assert await asyncio.wait_for(tier.get(key), 60) == entry
        assert not written.done()
    finally:
        link.open.set()
        await written


async def test_a_large_entry_has_longer_than_a_small_one(open_tier, link):
    """With a timeout of 2 seconds, 3 MiB have 2.2 seconds, and 128 MiB have 10."""
    tier, (key, entry) = open_tier(timeout=2), item(1, 128 * MIB)
    large = asyncio.create_task(tier.put(key, entry))
    await eventually(lambda: link.stalls)
    with pytest.raises(TierError, match="no answer in time"):
        await tier.put(*item(2, 3 * MIB))
    link.open.set()
    await large
    assert await tier.header(key) == entry.header


async def test_a_restart_between_two_large_entries_costs_no_error(open_tier, redis_server):
    tier, (key, entry) = open_tier(is_slow=False), item(1, 3 * MIB)
    await tier.put(key, entry)
    redis_server.restart()
    await tier.put(key, entry)
    assert (await tier.get(key), tier.errors) == (entry, 0)


async def test_an_entry_that_is_evicted_while_it_is_read_is_a_miss(open_tier, link, redis_server):
    key, entry = item(1, 16 * MIB)
    await open_tier(is_slow=False).put(key, entry)
    reading = asyncio.create_task(open_tier().get(key))
    await eventually(lambda: link.stalls)
    redis_server.client.flushall()
    link.open.set()
    assert await reading is None


async def test_the_encoder_writes_several_entries_at_once(open_tier, link, redis_server):
    tier, items = open_tier(), [item(seed, 3 * MIB) for seed in range(6)]
    writer = BackgroundWriter(tier, max_pending_bytes=100 * MIB)
    for key, entry in items:
        writer.add(key, entry)
    await eventually(lambda: link.stalls >= 3)
    assert redis_server.client.dbsize() == 0
    link.open.set()
    await writer.drain()
    for key, entry in items:
        assert await tier.get(key) == entry


async def test_a_deferred_write_waits_for_its_release_or_for_a_caller(open_tier, monkeypatch):
    monkeypatch.setattr("mmstitch_encoder.cache.writer._MAX_DEFER_SECONDS", 600)
    tier = open_tier(is_slow=False)
    writer = BackgroundWriter(tier, max_pending_bytes=100 * MIB)
    released, awaited, plain = (item(seed, MIB) for seed in range(3))
    writer.add(*released, defer=True)
    writer.add(*awaited, defer=True)
    assert await writer.write(*plain)
    assert [await tier.get(key) for key, _ in (released, awaited)] == [None, None]
    writer.release(released[0])
    assert await writer.write(*awaited)
    await writer.drain()
    assert [await tier.get(key) for key, _ in (released, awaited)] == [released[1], awaited[1]]


async def test_after_a_deferral_runs_out_writes_start_at_once_until_a_release(
    open_tier, monkeypatch
):
    """As when the connector cannot reach the encoder's port, and so waits for each write."""
    tier = open_tier(is_slow=False)
    writer = BackgroundWriter(tier, max_pending_bytes=100 * MIB)
    first, second, third, plain = (item(seed, MIB) for seed in range(4))
    writer.add(*first, defer=True)
    await writer.drain()
    monkeypatch.setattr("mmstitch_encoder.cache.writer._MAX_DEFER_SECONDS", 600)
    writer.add(*second, defer=True)
    await asyncio.wait_for(writer.drain(), 60)
    assert [await tier.get(key) for key, _ in (first, second)] == [first[1], second[1]]
    writer.release(second[0])
    writer.add(*third, defer=True)
    assert await writer.write(*plain)
    assert await tier.get(third[0]) is None
    await writer.withdraw(third[0])
