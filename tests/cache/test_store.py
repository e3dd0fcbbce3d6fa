"""The durable store behind real services: in a folder, and on an S3-compatible server."""

import asyncio
import json
import os
import signal
import socket
import struct
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch

from mmstitch import Image, Video
from mmstitch.cache.files import locations
from mmstitch.errors import MmstitchError, NotStoredError, UnknownImageError
from tests.support import needs
from tests.support.clips import clip
from tests.support.pictures import png, sha256
from tests.support.processes import PATIENCE_SECONDS, free_ports, run
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.relay import relay
from tests.support.services import as_caller, eventually
from tests.support.stores import BucketStore, FolderStore, Minio

IMAGE, OTHER = png(90, 40, seed=401), png(30, 70, seed=402)
BY_HASH = Image(sha256=sha256(IMAGE))
IN_A_FOLDER = pytest.mark.parametrize("store", ["folder"], indirect=True)


@pytest.fixture(scope="module")
def minio():
    with Minio(needs.program("minio")) as server:
        yield server


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return FolderStore(tmp_path)
    server = request.getfixturevalue("minio")
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    return BucketStore(server)


@pytest.fixture
def fleet(services, tiny, store):
    """Starts an encoder with an empty memory, and gives the client of its gateway."""

    async def start(model=tiny, namespace="default", **settings):
        settings.setdefault("store_timeout_seconds", PATIENCE_SECONDS)
        encoder = await services.encoder(model, store_url=store.url, **settings)
        gateway = await services.gateway(
            model, encoders=[encoder.address], backend="none", namespace=namespace
        )
        gateway.client.address = gateway.address
        return gateway.client

    return start


async def tier_of(client, image):
    return (await client.prepare("", [image])).images[0].tier


async def command(*arguments, status=0):
    result = await asyncio.to_thread(run, *arguments, "--json")
    assert result.returncode == status, result.stderr
    return json.loads(result.stdout) if result.stdout else result.stderr


async def test_what_was_warmed_is_served_by_hash_after_a_restart_and_is_promoted(
    fleet, store, redis_server, reference, decodes
):
    await (await fleet(redis_url=redis_server.url)).warm(IMAGE)
    redis_server.client.flushall()
    decodes.clear()
    client = await fleet(redis_url=redis_server.url)
    (status,) = await client.lookup([BY_HASH])
    assert (status.in_memory, status.in_redis, status.in_store) == (False, False, True)
    prepared = await client.prepare("", [BY_HASH])
    assert (prepared.images[0].tier, prepared.images[0].cache, decodes) == ("store", "redis", [])
    assert await tier_of(client, BY_HASH) == "memory"
    await eventually(redis_server.client.keys)

    (file,) = store.files()
    assert file.endswith(f"/{sha256(IMAGE)}.safetensors")
    opened = safetensors.torch.load(store.fs.cat_file(file))["embedding"]
    for rows in (prepared.embeddings[0].numpy(), opened):
        assert relative_error(rows, reference.embedding(IMAGE)) < FLOAT32_PARITY

    (replica,) = await client.cache_stats()
    assert (replica.store.entries, replica.store.used_bytes) == (1, store.fs.size(file))
    assert (replica.encoder.store_hits, replica.encoder.redis_hits) == (1, 0)
    assert (await client.evict([BY_HASH])).removed == (sha256(IMAGE),)
    assert store.files() == redis_server.client.keys() == []


@IN_A_FOLDER
async def test_a_hit_serves_the_connector_through_redis(services, tiny, fleet, store, redis_server):
    await (await fleet()).warm(IMAGE)
    encoder = await services.encoder(tiny, store_url=store.url, redis_url=redis_server.url)
    core = await services.core(tiny, encoders=[encoder.address], backend="none")
    with as_caller():
        stored, report = await core.cache.get_reference(sha256(IMAGE), None, None, False)
    assert report.tier == "store"
    assert redis_server.client.exists(stored.cache_key)


@IN_A_FOLDER
async def test_a_full_redis_does_not_stop_warming_and_is_filled_only_if_it_may_evict(
    fleet, store, redis_server, tower
):
    client = await fleet(redis_url=redis_server.url)
    await client.prepare("", [OTHER])
    await eventually(lambda: redis_server.client.keys(f"*:{sha256(OTHER)}"))
    assert store.files() == []
    client = await fleet(redis_url=redis_server.url)
    assert (await client.warm(OTHER)).tier == "redis"  # and copied, without an encode

    used = redis_server.client.info()["used_memory"]
    redis_server.client.config_set("maxmemory", used * 21 // 20, "maxmemory-policy", "allkeys-lru")
    assert (await client.warm(IMAGE)).tier == "miss"
    assert len(store.files()) == 2
    assert not (await client.lookup([BY_HASH]))[0].in_redis
    redis_server.client.config_set("maxmemory", 0)
    assert (await client.warm(BY_HASH, allow_eviction=True)).tier == "store"
    assert (await client.lookup([BY_HASH]))[0].in_redis
    assert tower.images_queued == 2


@IN_A_FOLDER
async def test_live_traffic_is_stored_if_asked_and_namespaces_stay_apart(fleet, store):
    client = await fleet(namespace="..", store_live_traffic=True)
    await client.prepare("", [IMAGE])
    await eventually(lambda: any(name.endswith(".safetensors") for name in store.files()))
    assert await tier_of(await fleet(namespace=".."), BY_HASH) == "store"
    with pytest.raises(UnknownImageError):
        await tier_of(await fleet(namespace="%2E%2E"), BY_HASH)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-5] + bytes([data[-5] ^ 1]) + data[-4:],
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"F32", b"I32"),
        lambda data: b"",
    ],
    ids=["one bit", "cut short", "other dtype", "empty"],
)
async def test_a_damaged_file_is_a_miss_and_is_replaced(fleet, store, damage):
    client = await fleet()
    await client.warm(IMAGE)
    (file,) = store.files()
    sound = safetensors.torch.load(store.fs.cat_file(file))["embedding"]
    store.fs.pipe_file(file, damage(store.fs.cat_file(file)))
    assert await tier_of(client, IMAGE) == "miss"
    await eventually(lambda: store.files() == [file])
    assert safetensors.torch.load(store.fs.cat_file(file))["embedding"].allclose(sound, atol=1e-5)


async def test_a_store_that_hangs_costs_no_request_and_is_used_again_afterwards(fleet, store):
    await (await fleet()).warm(IMAGE)
    client = await fleet(store_timeout_seconds=0.5, memory_cache_bytes=0)
    with store.hung(store.files()[0]):
        assert await tier_of(client, IMAGE) == "miss"

    async def is_back():
        return await tier_of(client, IMAGE) == "store"

    await eventually(is_back)
    assert (await client.cache_stats())[0].encoder.store_errors > 0


@IN_A_FOLDER
async def test_a_batch_that_waits_for_the_store_leaves_room_for_live_reads(fleet, store):
    client = await fleet()
    await client.warm(IMAGE)
    (file,) = store.files()
    hashes = [f"{number:064x}" for number in range(64)]
    pipes = [Path(file).with_stem(name) for name in hashes]
    for pipe in pipes:
        os.mkfifo(pipe)  # opening it blocks
    batch = asyncio.create_task(client.warm_batch([Image(sha256=name) for name in hashes]))
    try:
        await eventually(lambda: any(thread.name == "store" for thread in threading.enumerate()))
        assert await tier_of(client, BY_HASH) == "store"
        assert not batch.done()
    finally:
        writers = [os.open(pipe, os.O_RDWR) for pipe in pipes]
        for pipe, writer in zip(pipes, writers, strict=True):
            pipe.unlink()
            os.close(writer)
        await batch


@IN_A_FOLDER
async def test_removing_from_a_lost_mount_is_not_reported_as_done(fleet, store, tmp_path):
    client = await fleet()
    await client.warm(IMAGE)
    store.fs.mv(store.root, tmp_path / "unmounted")
    (failure,) = (await client.evict([BY_HASH])).failures.values()
    assert f"the store at {store.url} failed" in failure


@IN_A_FOLDER
async def test_a_write_that_cannot_take_its_name_is_not_stored(fleet, store):
    client = await fleet()
    await client.warm(IMAGE)
    (file,) = store.files()
    location = locations.open_location(store.url, 1)
    store.fs.rm_file(file)
    store.fs.mkdir(file)
    with pytest.raises(IsADirectoryError):
        location.write(file.removeprefix(f"{store.root}/"), [b"values"])
    assert store.files() == []


@pytest.mark.parametrize("store", ["bucket"], indirect=True)
async def test_has_says_that_the_store_does_not_answer(fleet, store, redis_server):
    client = await fleet(redis_url=redis_server.url, store_timeout_seconds=0.5)
    with store.hung(None):
        error = await asyncio.to_thread(
            run, "cache", "has", "--gateway", client.address, sha256(IMAGE)
        )
    assert f"1 of 1 image(s) were not found, but the store at {store.url} failed" in error.stderr


async def test_a_store_that_is_gone_costs_no_request_and_fails_warming(fleet, store):
    client = await fleet(store_live_traffic=True)
    await client.warm(IMAGE)
    store.vanish()
    assert await tier_of(client, IMAGE) == "miss"
    with pytest.raises(NotStoredError, match="the store at"):
        await client.warm(OTHER)
    assert "the store at" in (await client.cache_stats())[0].error


@pytest.mark.parametrize("store", ["bucket"], indirect=True)
async def test_a_bucket_that_takes_no_connection_is_skipped_until_it_does(
    fleet, store, monkeypatch, caplog
):
    caplog.set_level("INFO", "mmstitch.cache.breaker")
    await (await fleet()).warm(IMAGE)
    port = free_ports()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    client = await fleet()
    assert await tier_of(client, OTHER) == "miss"
    assert f"going on without the store at {store.url}: Could not connect" in caplog.text
    async with relay(store.server.port, lambda _: asyncio.sleep(0), port):
        await eventually(lambda: f"the store at {store.url} is back" in caplog.text)
        assert await tier_of(client, BY_HASH) == "store"


@IN_A_FOLDER
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs Linux's /dev/full")
async def test_a_full_disk_fails_warming_by_name_and_leaves_nothing(fleet, store, monkeypatch):
    def on_full_disk(path):
        Path(store.root, f"{path}.partial").symlink_to("/dev/full")
        return f"{path}.partial"

    client = await fleet()
    monkeypatch.setattr(locations, "partial_path", on_full_disk)
    with pytest.raises(NotStoredError, match="No space left"):
        await client.warm(IMAGE)
    assert store.fs.glob(f"{store.root}/*/*/*") == []
    assert await tier_of(client, IMAGE) == "miss"


@pytest.mark.parametrize("store", ["bucket"], indirect=True)
async def test_a_full_bucket_fails_warming_by_name_and_costs_no_request(fleet, store):
    client = await fleet(store_live_traffic=True)
    await client.warm(IMAGE)
    store.limit(100)
    with pytest.raises(NotStoredError, match="quota"):
        await client.warm(OTHER)
    assert await tier_of(client, OTHER) == "miss"
    assert await tier_of(client, BY_HASH) == "store"
    assert len(store.files()) == 1


@IN_A_FOLDER
async def test_a_writer_that_is_killed_leaves_the_old_file_whole(fleet, store):
    client = await fleet()
    await client.warm(IMAGE)
    (file,) = store.files()
    script = """if True:
        import os, sys
        from mmstitch.cache.files.locations import open_location

        def parts():
            yield bytes(2**20)
            os.kill(os.getpid(), 9)

        open_location(sys.argv[1], 1).write(sys.argv[2], parts())
    """
    path = file.removeprefix(f"{store.root}/")
    assert run("-c", script, store.url, path, program=sys.executable).returncode == -signal.SIGKILL
    assert len(store.files()) == 2
    assert await tier_of(client, BY_HASH) == "store"


@pytest.mark.parametrize("store", ["bucket"], indirect=True)
async def test_an_upload_that_is_cut_off_is_not_stored(services, fleet, store, monkeypatch):
    async def cut_off(client_reader, client_writer):
        """It passes on small requests, and drops the connection within a large one."""
        reader, writer = await asyncio.open_connection("127.0.0.1", store.server.port)

        async def replies():
            while data := await reader.read(4096):
                client_writer.write(data)

        replying = asyncio.create_task(replies())
        sent = 0
        while sent < 8000 and (data := await client_reader.read(1024)):
            sent = len(data) if data.startswith((b"GET", b"HEAD", b"PUT")) else sent + len(data)
            writer.write(data)
        replying.cancel()
        writer.close()
        client_writer.close()

    proxy = await asyncio.start_server(cut_off, "127.0.0.1", 0)
    services.callback(proxy.close)
    store.files()  # its own client connects to the server itself
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
    client = await fleet()
    with pytest.raises(NotStoredError):
        await client.warm(IMAGE)
    assert store.files() == []


@pytest.mark.parametrize("store", ["bucket"], indirect=True)
async def test_a_reset_connection_does_not_turn_the_store_off(fleet, store, monkeypatch, caplog):
    async def reset(reader, writer):
        await reader.read(1)
        no_lingering = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, no_lingering
        )
        writer.transport.abort()

    port = free_ports()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    async with await asyncio.start_server(reset, "127.0.0.1", port):
        assert await tier_of(await fleet(), IMAGE) == "miss"
    assert f"the store at {store.url} failed" in caplog.text
    assert "going on without" not in caplog.text


async def test_prune_removes_by_fingerprint_size_and_age_and_only_its_own_files(
    fleet, store, checkpoint
):
    await (await fleet()).warm(IMAGE)
    (retired,) = store.files()
    client = await fleet(checkpoint("qwen2_vl"))
    video = clip(4)
    for file in (IMAGE, video, OTHER):
        await client.warm(file)
    store.fs.pipe_file(f"{retired}.txt", b"a user's notes")
    prune = ("cache", "prune", "--store-url", store.url, "--gateway", client.address)

    dry = await command(*prune, "--unused", "--older-than-days", 0, "--dry-run")
    assert dry["unused_fingerprints"] == [retired.split("/")[-2]]
    assert (dry["removed"]["old"]["files"], len(store.files())) == (3, 5)

    newest = next(file for file in store.files() if sha256(OTHER) in file)
    room = dry["removed"]["old"]["bytes"] - 1
    await command(*prune, "--unused", "--older-than-days", 1, "--max-size", f"{room} B")
    assert {newest, f"{retired}.txt"} < set(store.files())
    statuses = await client.lookup([BY_HASH, Video(video), OTHER])
    assert [status.in_store for status in statuses] == [False, True, True]
    assert retired not in store.files()


@IN_A_FOLDER
async def test_the_commands_warm_and_find_a_store_without_redis(fleet, store, tmp_path):
    flags = ("--gateway", (await fleet()).address, tmp_path / "a.png")
    (tmp_path / "a.png").write_bytes(IMAGE)
    assert (await command("warm", *flags, "--dry-run"))["missing"] == 1
    assert (await command("warm", *flags))["encoded"] == 1
    assert (await command("warm", *flags, "--dry-run"))["cached"] == 1
    assert (await command("cache", "has", *flags))["images"][0]["in_store"]


@pytest.mark.parametrize("url", ["gs://bucket", "s3://", "s3://user:secret@bucket"])
def test_a_url_of_another_kind_is_refused(url):
    with pytest.raises(MmstitchError, match=r"^--store-url is a folder, or s3://BUCKET/PREFIX$"):
        locations.open_location(url, 1)


@pytest.mark.parametrize("size", ["1,500GB", "1 500 GB", "500"])
async def test_prune_removes_nothing_for_a_size_that_could_be_misread(tmp_path, size):
    entry = tmp_path / "default" / ("0" * 32) / f"{sha256(IMAGE)}.safetensors"
    entry.parent.mkdir(parents=True)
    entry.write_bytes(bytes(1000))
    error = await command("cache", "prune", "--store-url", tmp_path, "--max-size", size, status=1)
    assert "--max-size is a number and a unit" in error
    assert entry.exists()
