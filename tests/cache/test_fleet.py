"""Two gateways over two encoders and one Redis, all real processes."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from PIL import ImageDraw

from mmstitch_gateway.replicas.ranking import rank
from tests.support import checkpoints
from tests.support.fleet import Processes
from tests.support.pictures import as_file, picture, png, sha256
from tests.support.processes import RedisServer, run, wait_until
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error

PIECES = 13


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Tiles of 2,304 patches make an encode last long enough to be caught under way."""
    folder = tmp_path_factory.mktemp("slow")
    return checkpoints.idefics3(folder, tile=96, patch=2, longest_edge=384, merge=8)


@pytest.fixture(scope="module")
def expected(model):
    return Reference(model).embedding


@pytest.fixture(scope="module")
def fleet(model, redis_program):
    with RedisServer(redis_program) as redis, Processes() as start:
        encoders = [start.encoder(model, redis) for _ in range(2)]
        tokenizer = start.serve("tokenizer", model)
        for process in (*encoders, tokenizer):
            process.ready()
        gateways = [
            start.gateway(model, [tokenizer], order) for order in (encoders, encoders[::-1])
        ]
        clients = [gateway.ready().client for gateway in gateways]
        yield SimpleNamespace(
            redis=redis.client, encoders=encoders, gateways=gateways, clients=clients
        )


def counts(fleet, name):
    return {
        r.address: getattr(r.encoder, name) for r in fleet.clients[0].cache_stats() if r.encoder
    }


def owner(fleet, image):
    address = rank(sha256(image), [encoder.address for encoder in fleet.encoders])[0]
    return next(encoder for encoder in fleet.encoders if encoder.address == address)


def storm(fleet, threads, image):
    return [threads.submit(fleet.clients[i % 2].prepare, "What?", [image]) for i in range(32)]


def screenshot(seed, mark=None):
    image = picture(384, 288, seed)
    if mark:
        ImageDraw.Draw(image).rectangle((20, 20, 40, 30), (mark, 0, 0))
    return as_file(image)


def cache(fleet, *arguments):
    return run("cache", *arguments, MMSTITCH_GATEWAY=fleet.gateways[1].address)


def test_32_simultaneous_requests_run_the_tower_once(fleet, expected):
    image, before = screenshot(1), sum(counts(fleet, "pieces_encoded").values())
    with ThreadPoolExecutor(32) as threads:
        results = [future.result() for future in storm(fleet, threads, image)]
    assert sum(counts(fleet, "pieces_encoded").values()) - before == PIECES
    assert [result.images[0].cache for result in results].count("miss") == 1
    assert len({result.embeddings[0] for result in results}) == 1
    assert relative_error(results[0].embeddings[0].numpy(), expected(image)) < FLOAT32_PARITY


def test_an_edit_encodes_only_the_changed_tiles_on_either_replica(fleet, expected):
    keys = fleet.redis.dbsize()
    assert fleet.clients[0].prepare("", [screenshot(2)]).images[0].pieces_encoded == PIECES
    wait_until(lambda: fleet.redis.dbsize() >= keys + 1 + PIECES, "the background writes")
    edits = {owner(fleet, edit): edit for edit in (screenshot(2, mark) for mark in range(1, 30))}
    assert len(edits) == 2
    for edit in edits.values():
        prepared = fleet.clients[1].prepare("", [edit])
        (report,) = prepared.images
        assert (report.cache, report.pieces, report.pieces_encoded) == ("miss", PIECES, 2)
        assert relative_error(prepared.embeddings[0].numpy(), expected(edit)) < FLOAT32_PARITY


def test_rm_reaches_redis_and_every_memory_and_takes_the_tiles(fleet, tmp_path):
    image, path = screenshot(3), tmp_path / "shot.png"
    path.write_bytes(image)
    first = owner(fleet, image)
    fleet.clients[0].prepare("", [image])
    wait_until(lambda: fleet.clients[0].lookup([image])[0].in_redis, "the background write")
    assert cache(fleet, "has", path).stdout == f"{path}: memory, redis\n"
    # An edit that the other replica owns brings most of the tiles into that one's memory.
    edit = next(e for e in (screenshot(3, m) for m in range(1, 30)) if owner(fleet, e) is not first)
    fleet.clients[0].prepare("", [edit])
    entries = counts(fleet, "memory_entries")

    removed = cache(fleet, "rm", "--json", path, "sha256:" + "0" * 64)
    assert json.loads(removed.stdout) == {"removed": [sha256(image)], "failures": {}}
    left = counts(fleet, "memory_entries")
    assert sorted(entries[a] - left[a] for a in left) == [PIECES - 2, 1 + PIECES]
    asked = cache(fleet, "has", sha256(image).upper())
    assert (asked.returncode, "not cached" in asked.stdout) == (1, True)
    assert fleet.clients[1].prepare("", [image]).images[0].pieces_encoded == PIECES


def test_stats_show_each_replica_and_redis(fleet):
    printed = cache(fleet, "stats")
    assert printed.returncode == 0
    for word in (*(encoder.address for encoder in fleet.encoders), "keys", "no limit"):
        assert word in printed.stdout
    replicas = json.loads(cache(fleet, "stats", "--json").stdout)["replicas"]
    assert [replica["redis"]["eviction_policy"] for replica in replicas] == ["noeviction"] * 2


def test_with_the_owner_killed_under_its_calls_every_request_succeeds_and_rm_names_it(
    fleet, expected
):
    """Last, because it leaves one encoder."""
    image = png(384, 384, seed=4)
    doomed, misses = owner(fleet, image), counts(fleet, "misses")
    doomed.popen.send_signal(signal.SIGSTOP)  # or it could finish before it is killed
    with ThreadPoolExecutor(32) as threads:
        futures = storm(fleet, threads, image)
        wait_until(lambda: "mmstitch_open_requests 0.0" not in fleet.gateways[0].metrics(), "calls")
        doomed.popen.send_signal(signal.SIGKILL)
        results = [future.result() for future in futures]
    ((survivor, now),) = counts(fleet, "misses").items()
    assert now == misses[survivor] + 1
    rows = expected(image)
    assert all(relative_error(r.embeddings[0].numpy(), rows) < FLOAT32_PARITY for r in results)

    removed = cache(fleet, "rm", sha256(image))
    assert (removed.returncode, removed.stdout) == (1, f"{sha256(image)}: removed\n")
    assert f"may remain at {doomed.address}" in removed.stderr
