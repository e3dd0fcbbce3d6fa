"""One suite over Redis in each topology."""

import asyncio
import signal
from contextlib import asynccontextmanager, suppress

import pytest

from mmstitch.cache.entry import CorruptEntryError
from mmstitch.cache.redis.clients import connect
from mmstitch.cache.redis.fields import redis_bytes
from mmstitch.cache.redis.tier import RedisTier
from mmstitch.cache.tier import TierError
from mmstitch.errors import SetupError
from tests.support import redis_groups
from tests.support.entries import item
from tests.support.services import eventually


@asynccontextmanager
async def opened(url, password=None, timeout=10):
    tier = RedisTier(
        connect(url, password, timeout), timeout, lambda key: 60 if key.is_tile else 600
    )
    try:
        yield tier
    finally:
        await tier.close()


def raw(group, key):
    """The plain client of the server that has `key`, on the right database."""
    for server in group.servers:
        if "/2?" in group.url:
            server.client.execute_command("SELECT", 2)
        if str(key).encode() in server.client.keys("*"):
            return server.client
    raise AssertionError(f"no server has {key}")


async def succeeds(work):
    with suppress(TierError):
        return await work() or True


@pytest.fixture(
    scope="module", params=["standalone", "with_tls", "cluster", "sentinel", "failed over"]
)
def group(request, redis_program, tmp_path_factory):
    start = getattr(redis_groups, request.param, redis_groups.sentinel)
    with start(redis_program, tmp_path_factory.mktemp("redis")) as group:
        if request.param == "failed over":
            group.fail_over()
        yield group


@pytest.fixture
async def tier(group):
    async with opened(group.url) as tier:
        yield tier


@pytest.mark.parametrize("size", [0, 64, 2**20 - 64, 2**20, 42 * 2**20])
async def test_an_entry_comes_back_whole_and_takes_the_memory_foretold(tier, group, size):
    key, entry = item(size, size)
    assert await tier.get(key) is None
    await tier.put(key, entry)
    assert await tier.get(key) == entry
    used = raw(group, key).memory_usage(str(key), samples=0)
    assert abs(used - redis_bytes(size)) <= 1024 + 0.03 * used
    assert (await tier.remove(key), await tier.remove(key), await tier.get(key)) == (
        True,
        False,
        None,
    )


async def test_many_entries_at_once_reach_every_server(tier, group):
    items = [item(seed) for seed in range(200)]
    await asyncio.gather(*(tier.put(*pair) for pair in items))
    assert await asyncio.gather(*(tier.get(key) for key, _ in items)) == [e for _, e in items]
    assert {raw(group, key) for key, _ in items[:40]} == {server.client for server in group.servers}
    assert (await tier.usage()).entries >= 200
    assert tier.errors == 0


async def test_reading_renews_an_entrys_ttl_and_looking_does_not(tier, group):
    (key, entry), (tile, tile_entry) = item("life"), item("life", is_tile=True)
    await tier.put(key, entry)
    await tier.put(tile, tile_entry)
    assert 0 < raw(group, tile).ttl(str(tile)) <= 60
    server = raw(group, key)
    assert 60 < server.ttl(str(key)) <= 600
    server.expire(str(key), 50)
    assert await tier.header(key) == entry.header
    assert server.ttl(str(key)) <= 50
    await tier.get(key)
    assert server.ttl(str(key)) > 50


@pytest.mark.parametrize(
    "damage", [lambda r, key: r.hdel(key, "1"), lambda r, key: r.set(key, "a string")]
)
async def test_a_damaged_entry_is_noticed_and_can_be_replaced(tier, group, damage):
    key, entry = item("damage", 3 * 2**20)
    await tier.put(key, entry)
    damage(raw(group, key), str(key))
    assert await tier.header(key) is None
    with pytest.raises(CorruptEntryError):
        await tier.get(key)
    await tier.put(key, entry)
    assert await tier.get(key) == entry


@pytest.mark.parametrize("size", [4096, 3 * 2**20])
async def test_a_full_server_refuses_a_write_whole_and_goes_on_serving_reads(tier, group, size):
    (key, entry), (other, other_entry) = item("kept", size), item("refused", size)
    await tier.put(key, entry)
    for server in group.servers:
        server.client.config_set("maxmemory", 1)
    try:
        with pytest.raises(TierError, match=r"(?i)memory"):
            await tier.put(other, other_entry)
        assert (await tier.get(key), await tier.get(other)) == (entry, None)
        usage = await tier.usage(key)
        assert usage.used_bytes > usage.limit_bytes == 1
    finally:
        for server in group.servers:
            server.client.config_set("maxmemory", 0)


async def test_one_tier_keeps_its_entries_across_a_sentinel_failover(redis_program, tmp_path):
    (before, entry), (after, later_entry) = item(1, 3 * 2**20), item(2, 3 * 2**20)
    with redis_groups.sentinel(redis_program, tmp_path) as group:
        async with opened(group.url) as tier:
            await tier.put(before, entry)
            group.fail_over()
            await eventually(lambda: succeeds(lambda: tier.put(after, later_entry)))
            assert (await tier.get(before), await tier.get(after)) == (entry, later_entry)


async def test_a_hung_cluster_node_leaves_the_others_in_use_and_comes_back(redis_program, tmp_path):
    items = [item(seed) for seed in range(30)]
    with redis_groups.cluster(redis_program, tmp_path) as group:
        async with opened(group.url, timeout=2) as tier:
            for pair in items:
                await tier.put(*pair)
            hung = group.servers[2]
            theirs = [key for key, _ in items if raw(group, key) is hung.client]
            hung.process.popen.send_signal(signal.SIGSTOP)
            assert not await succeeds(lambda: tier.get(theirs[0]))
            served = [key for key, _ in items if await succeeds(lambda key=key: tier.get(key))]
            assert (served, tier.errors) == ([key for key, _ in items if key not in theirs], 1)
            hung.process.popen.send_signal(signal.SIGCONT)
            await eventually(lambda: succeeds(lambda: tier.get(theirs[0])))


async def test_the_password_may_be_given_apart_and_an_unknown_authority_is_refused(
    redis_program, tmp_path
):
    with redis_groups.with_tls(redis_program, tmp_path) as group:
        url = "rediss://" + group.url.partition("@")[2]
        async with opened(url, redis_groups.PASSWORD) as tier:
            assert await tier.get(item(0)[0]) is None
        for bad, password, cause in [
            (url, "wrong", "AuthenticationError"),
            (url.partition("?")[0], redis_groups.PASSWORD, "certificate verify failed"),
        ]:
            async with opened(bad, password) as tier:
                with pytest.raises(TierError, match=cause):
                    await tier.get(item(0)[0])


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:6379",
        "http://127.0.0.1",
        "redis://:secret/word@127.0.0.1",
        "redis://:secret@127.0.0.1?ssl_ca_certs=ca.pem",
        "redis+sentinel://:secret@127.0.0.1:26379",
        "redis+cluster://:secret@",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(url):
    with pytest.raises(SetupError, match="--redis-url") as caught:
        connect(url, None, 1)
    assert "secret" not in str(caught.value)
