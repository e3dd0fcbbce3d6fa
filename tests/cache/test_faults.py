"""Whatever Redis does, a request gets the right embedding. Real processes, and no memory tier."""

import itertools
import signal

import pytest

from mmstitch import Client
from tests.support.pictures import png
from tests.support.processes import RedisServer, up, wait_until
from tests.support.reference import FLOAT32_PARITY, relative_error

SEEDS = itertools.count()


@pytest.fixture(scope="module")
def redis(redis_program):
    with RedisServer(redis_program) as server:
        yield server


@pytest.fixture(scope="module")
def client(tiny, redis):
    flags = ("--backend", "none", "--memory-cache-bytes", 0, "--redis-timeout-seconds", 1)
    with up(tiny, "--redis-url", redis.url, *flags) as stack, Client(stack.gateway) as client:
        yield client


@pytest.fixture
def ask(client, reference):
    def ask(image):
        prepared = client.prepare("What?", [image])
        error = relative_error(prepared.embeddings[0].numpy(), reference.embedding(image))
        assert error < FLOAT32_PARITY
        return prepared.images[0].cache

    return ask


@pytest.fixture
def stored(ask):
    """An image that Redis serves."""
    image = fresh()
    wait_until(lambda: ask(image) == "redis", "a hit")
    return image


def fresh():
    return png(60, 30, next(SEEDS))


def count(client, name):
    return getattr(client.cache_stats()[0].encoder, name)


def test_slow(redis, ask, stored):
    for image, source in [(stored, "redis"), (fresh(), "miss")]:
        redis.client.client_pause(200)
        assert ask(image) == source


def test_hung_it_is_waited_for_once_and_returns_by_itself(redis, client, ask, stored):
    errors = count(client, "redis_errors")
    redis.process.popen.send_signal(signal.SIGSTOP)
    try:
        assert ask(stored) == "miss"
        after_first = count(client, "redis_errors")
        assert [ask(fresh()) for _ in range(10)] == ["miss"] * 10
        assert count(client, "redis_errors") == after_first > errors
    finally:
        redis.process.popen.send_signal(signal.SIGCONT)
    wait_until(lambda: ask(stored) == "redis", "the cache to return")


def test_full_it_still_serves_what_it_has(redis, client, ask, stored):
    errors = count(client, "redis_errors")
    redis.client.config_set("maxmemory", 1)
    try:
        assert ask(fresh()) == "miss"
        wait_until(lambda: count(client, "redis_errors") > errors, "a refused write")
        assert ask(stored) == "redis"
    finally:
        redis.client.config_set("maxmemory", 0)


def test_stopped_and_restarted(redis, ask, stored):
    redis.process.stop()
    assert ask(stored) == "miss"
    redis.restart()
    wait_until(lambda: ask(stored) == "redis", "the cache to return")


def test_restarted_between_two_requests(redis, ask, stored):
    redis.restart()
    assert ask(stored) == "miss"
    wait_until(lambda: ask(stored) == "redis", "the entry to be written again")


def test_with_every_entry_and_tile_corrupted(redis, client, ask):
    image = fresh()
    redis.client.flushall()
    ask(image)
    wait_until(lambda: redis.client.dbsize() >= 8 and ask(image) == "redis", "the writes")
    corrupt = count(client, "corrupt_entries")
    for key in redis.client.scan_iter():
        redis.client.hset(key, "0", redis.client.hget(key, "0")[::-1])
    assert ask(image) == "miss"
    assert count(client, "corrupt_entries") == corrupt + 8
    wait_until(lambda: ask(image) == "redis", "the entry to be replaced")


def test_refusing_writes_it_still_serves_what_it_has(redis, ask, stored):
    redis.client.config_set("min-replicas-to-write", 1)
    try:
        assert [ask(stored), ask(fresh()), ask(stored)] == ["redis", "miss", "redis"]
    finally:
        redis.client.config_set("min-replicas-to-write", 0)
