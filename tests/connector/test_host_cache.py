"""What the connector keeps in host memory, over a real Redis."""

import gc
from contextlib import closing
from types import SimpleNamespace

import pytest

from mmstitch.cache.redis.fields import pack
from mmstitch.cache.references import Reference
from mmstitch.memory.arena import Arena
from mmstitch_vllm.host_cache import HostCache
from mmstitch_vllm.reader import Reader
from tests.support.entries import item
from tests.support.processes import wait_until

SIZE = 2 * 2**20


@pytest.fixture
def host(redis_server):
    """A cache with room for three entries of SIZE. `reads` names those that it has read."""
    arena, reads, names = Arena.private(3 * SIZE), [], {}

    def read(reference, source, buffer):
        reads.append(names[reference])
        return reader.read(reference, source, buffer)

    def stored(name, size=SIZE):
        key, entry = item(name, size)
        redis_server.client.hset(str(key), mapping=pack(entry))
        reference = Reference.to(entry.header.embedding, 0)
        names[reference] = name
        return reference

    def hold(*references):
        cache.acquire(dict.fromkeys(references))
        for reference in references:
            cache[reference].read.result(60)
            expected = item(names[reference], reference.entry_bytes)[1].data
            assert cache[reference].buffer == expected

    def use(*references):
        hold(*references)
        for reference in references:
            cache.release(reference)

    with closing(Reader(redis_server.settings)) as reader:
        cache = HostCache(read, arena)
        yield SimpleNamespace(
            cache=cache, arena=arena, reads=reads, stored=stored, hold=hold, use=use
        )


def test_an_image_that_returns_is_not_read_again(host, redis_server):
    image = host.stored("a")
    host.use(image)
    redis_server.client.flushall()
    host.use(image)
    assert (host.reads, host.cache.held_bytes) == (["a"], 0)


def test_the_least_recently_used_entry_makes_room(host):
    images = {name: host.stored(name) for name in "abcd"}
    for name in "abcadacb":
        host.use(images[name])
    assert host.reads == list("abcdb")


def test_a_request_does_not_push_out_its_own_entries(host):
    a, b, c, d = map(host.stored, "abcd")
    for image in (a, b, c):
        host.use(image)
    host.use(d, a)
    assert host.reads == list("abcd")


def test_held_entries_stay_and_one_without_room_goes_on_the_heap(host):
    a, b, c, d = map(host.stored, "abcd")
    host.hold(a, b, c)
    host.hold(d)
    assert host.arena.offset_of(host.cache[d].buffer) is None
    host.hold(a, b, c)
    assert (host.reads, host.cache.held_bytes) == (list("abcd"), 4 * SIZE)


def test_an_entry_larger_than_the_cache_pushes_nothing_out(host):
    small, huge = host.stored("a"), host.stored("b", 4 * SIZE)
    for image in (small, huge, small):
        host.use(image)
    assert host.reads == ["a", "b"]


def test_rows_that_are_still_viewed_outlast_their_entry(host):
    first, *others = map(host.stored, "abcdef")
    host.hold(first)
    view = host.cache[first].buffer[64:]
    host.cache.release(first)
    for image in others:
        host.use(image)
    assert view == item("a", SIZE)[1].data[64:]


@pytest.mark.parametrize("fault", ["missing", "corrupt"])
def test_a_failed_read_is_not_kept_and_frees_its_room(host, redis_server, fault):
    """vLLM may go long without a full garbage collection, so the room must not wait for one."""
    image = host.stored("a", 3 * SIZE)
    if fault == "missing":
        redis_server.client.flushall()
    else:
        redis_server.client.hset(image.key, "1", b"damaged")
    gc.disable()
    try:
        host.cache.acquire({image: None})
        assert host.cache[image].read.exception(60)
        host.cache.release(image)
        wait_until(lambda: host.arena.try_allocate(3 * SIZE), "the room", seconds=10)
    finally:
        gc.enable()
    host.use(host.stored("a", 3 * SIZE))
    assert host.reads == ["a", "a"]


def test_nothing_is_dropped_for_an_entry_that_cannot_fit_between_the_held_ones(host):
    a, b, c = map(host.stored, "abc")
    host.use(a, b, c)
    host.hold(b)
    host.use(host.stored("d", 2 * SIZE))
    host.use(a, c)
    assert host.reads == list("abcd")


@pytest.mark.parametrize("rows", [10**12, 10**30, 10**400], ids=["large", "huge", "no float"])
def test_an_entry_that_no_memory_can_hold_fails_alone(host, rows):
    image = host.stored("a")
    absurd = image.model_copy(update={"shape": (rows, 8192)})
    host.cache.acquire({absurd: None})
    assert isinstance(host.cache[absurd].read.exception(0), MemoryError)
    host.use(image)
    host.cache.release(absurd)
    assert host.cache.held_bytes == 0
