"""The connector's reads, against a real Redis. tests/vllm runs it inside vLLM."""

import base64
import signal
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from mmstitch import Size
from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.cache.redis.fields import pack
from mmstitch.cache.references import Reference
from mmstitch.memory.arena import Arena
from mmstitch.types.results import Dtype, EmbeddingHeader
from mmstitch_vllm.host_cache import HostCache
from mmstitch_vllm.loads import LoadTracker, RequestItem
from mmstitch_vllm.reader import Reader
from tests.support.processes import run, wait_until

VALUES = np.arange(40, dtype=np.float32).reshape(10, 4)


@pytest.fixture
def loads(redis_server):
    with closing(Reader(redis_server.settings)) as reader:
        cache = HostCache(reader.read, Arena.private(2**20))
        yield LoadTracker(cache, limit_bytes=2 * VALUES.nbytes)


@pytest.fixture
def stored(redis_server):
    def store(name, first_row=0, length=10):
        key = Key("a:b/é", "f", name)
        embedding = EmbeddingHeader(name, Size(1, 1), Dtype.FLOAT32, (10, 4), str(key))
        entry = Entry(EntryHeader(embedding), memoryview(VALUES.tobytes()))
        redis_server.client.hset(str(key), mapping=pack(entry))
        return RequestItem(f"{name}{first_row}", 0, length, Reference.to(embedding, first_row))

    return store


def outcome(loads, request, needs):
    def settled():
        return "ready" if loads.ensure(request, needs) else loads.take_failed() and "failed"

    return wait_until(settled, "the load")


def test_rows_that_have_arrived_outlast_their_eviction(loads, stored, redis_server):
    needs = [stored("a", 0, 3), stored("a", 3, 7)]
    assert outcome(loads, "one", needs) == "ready"
    assert redis_server.client.info("commandstats")["cmdstat_hmget"]["calls"] == 1
    redis_server.client.flushall()
    assert loads.ensure("one", needs[1:])
    assert loads.ensure("two", needs[1:])
    loads.release("one")
    assert not loads.has("a0")
    assert (loads.rows("a3").shape, loads.rows("a3").data) == ((7, 4), VALUES[3:].tobytes())
    assert loads.ensure("two", [])
    assert (loads.has("a3"), loads.held_bytes) == (False, 0)


@pytest.mark.parametrize("fault", ["missing", "corrupt", "shape", "key", "down"])
def test_a_bad_entry_fails_its_request_alone(loads, stored, redis_server, fault):
    good, bad = stored("a"), stored("b")
    assert outcome(loads, "other", [good]) == "ready"
    change = {"shape": {"shape": (20, 2)}, "key": {"key": "elsewhere"}}.get(fault, {})
    if fault == "missing":
        redis_server.client.delete(bad.reference.key)
    elif fault == "corrupt":
        redis_server.client.hset(bad.reference.key, "0", bytes(VALUES.nbytes))
    elif fault == "down":
        redis_server.process.stop()
    wrong = RequestItem(bad.identifier, 0, 10, bad.reference.model_copy(update=change))
    assert outcome(loads, "one", [good, wrong]) == "failed"
    assert (loads.has(good.identifier), loads.has(bad.identifier)) == (True, False)
    if fault in ("missing", "corrupt"):
        assert not redis_server.client.exists(bad.reference.key)
        assert outcome(loads, "again", [stored("b")]) == "ready"


def test_an_enclosed_entry_needs_no_redis_and_is_checked(loads, stored, redis_server):
    need = stored("a", 3, 7)
    redis_server.process.stop()
    short, whole = (base64.b64encode(values).decode() for values in (VALUES[1:], VALUES))
    assert outcome(loads, "one", [replace(need, source=short)]) == "failed"
    assert outcome(loads, "two", [replace(need, source=whole)]) == "ready"
    assert loads.rows("a3").data == VALUES[3:].tobytes()


def test_a_redis_that_hangs_holds_up_no_other_request(loads, stored, redis_server):
    needs = [stored("a")]
    redis_server.process.popen.send_signal(signal.SIGSTOP)
    assert not loads.ensure("one", needs)
    assert loads.ensure("text alone", [])
    redis_server.process.popen.send_signal(signal.SIGCONT)
    assert outcome(loads, "one", needs) == "ready"


def test_past_the_limit_a_request_waits_and_alone_it_may_exceed_it(loads, stored):
    first, large = [stored("a")], [stored(name) for name in "bcd"]
    assert outcome(loads, "one", first) == "ready"
    assert (loads.ensure("two", large), loads.held_bytes) == (False, VALUES.nbytes)
    assert (loads.ensure("later", [stored("e")]), loads.held_bytes) == (False, VALUES.nbytes)
    loads.release("one")
    assert outcome(loads, "two", large) == "ready"


def test_an_item_past_the_end_of_its_entry_is_refused(stored):
    with pytest.raises(ValueError, match="more positions"):
        stored("a", first_row=1)


def test_it_loads_no_package_whose_version_could_be_at_odds_with_vllms():
    code = "import sys, mmstitch_vllm.loads, mmstitch_vllm.reader; print(*sys.modules)"
    loaded = {
        name.partition(".")[0] for name in run("-c", code, program=sys.executable).stdout.split()
    }
    assert "redis" in loaded
    assert loaded.isdisjoint({"grpc", "google", "transformers", "PIL", "fastapi", "tokenizers"})
