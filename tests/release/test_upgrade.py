"""Release 0.1's client, commands and services work with today's, as they must during an upgrade.

Release 0.1 runs in subprocesses, and today's services in the test's own process.
"""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file

from mmstitch import AsyncClient, Sampling
from mmstitch.errors import InvalidImageError, MmstitchError
from mmstitch_gateway.core.request_files import RequestImage, RequestVideo
from tests.support.clips import clip
from tests.support.pictures import png, sha256
from tests.support.processes import RedisServer, run
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.release import Release
from tests.support.services import eventually, prepare

WIDE, TALL = png(90, 40, seed=301), png(30, 70, seed=301)
CUT = TALL[:-1000]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def old(release, tiny, redis_program):
    """Release 0.1's tokenizer and encoder, and the encoder's Redis. Tests use their own images."""
    with RedisServer(redis_program) as redis, release.processes() as processes:
        tokenizer, encoder = processes.serve("tokenizer", tiny), processes.encoder(tiny, redis)
        yield SimpleNamespace(tokenizer=tokenizer.ready(), encoder=encoder.ready(), redis=redis)


@pytest.fixture
def files(tmp_path):
    for name, data in {"wide.png": WIDE, "tall.png": TALL, "cut.png": CUT}.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


@pytest.fixture
async def gateway(services, tiny, redis_server):
    """Today's gateway, before today's tokenizer and encoder."""
    encoder = await services.encoder(tiny, redis_url=redis_server.url)
    return await services.gateway(tiny, encoders=[encoder.address])


@pytest.fixture
def old_command(release, files):
    """Runs one of release 0.1's commands, and gives its standard output."""

    async def old_command(*arguments, status=0):
        result = await asyncio.to_thread(release.command, *arguments, cwd=files)
        assert result.returncode == status, result.stderr
        return result.stdout

    return old_command


async def assert_prepares_as_the_reference(client, reference, image):
    prepared = await client.prepare("What?", [image])
    assert prepared.prompt.token_ids == reference.token_ids("What?", [image])
    rows = prepared.embeddings[0].numpy()
    assert relative_error(rows, reference.embedding(image)) < FLOAT32_PARITY


async def assert_administers_the_cache(client, image):
    assert (await client.warm(image)).cache == "miss"
    assert (await client.lookup([image]))[0].in_redis
    assert (await client.cache_stats())[0].redis.keys > 0
    assert (await client.evict([image])).removed == (sha256(image),)
    assert not (await client.lookup([image]))[0].in_redis


def test_the_old_command_refuses_to_run_on_todays_packages(release):
    result = run("--help", program=release.launcher)
    assert result.returncode == 1
    assert "is not release 0.1's" in result.stderr


async def test_the_old_client_calls_todays_gateway(release, gateway, reference, files):
    program = Path(__file__).with_name("client_program.py")
    result = await asyncio.to_thread(release.python, program, gateway.address, cwd=files)
    assert result.returncode == 0, result.stderr
    got = json.loads(result.stdout)
    assert Path(got.pop("package")).is_relative_to(release.folder)
    assert relative_error(got.pop("rows"), reference.embedding(WIDE)) < FLOAT32_PARITY
    assert got.pop("encoder")["misses"] == 2
    answer_ids, answer = reference.greedy("What?", [WIDE], 8)
    assert got == {
        "family": "idefics3",
        "token_ids": reference.token_ids("What?", [WIDE, TALL]),
        "caches": ["miss", "memory"],
        "streamed": answer,
        "generated": answer_ids,
        "warmed": "miss",
        "in_redis": True,
        "removed": [sha256(TALL)],
        "damaged": "InvalidImageError",
        "unknown": "UnknownImageError",
    }


async def test_the_old_tokenize_and_embed_give_what_todays_gateway_gives(
    old_command, gateway, tiny, files
):
    ids = await old_command("tokenize", "--model", tiny, "--image", "wide.png", "What?")
    out = files / "rows.safetensors"
    await old_command("embed", "--model", tiny, "--dtype", "float32", "--out", out, "wide.png")

    prepared = await gateway.client.prepare("What?", [WIDE])
    assert list(map(int, ids.split(","))) == prepared.prompt.token_ids
    assert relative_error(prepared.embeddings[0].numpy(), load_file(out)["0"]) < FLOAT32_PARITY


async def test_the_old_ask_gets_the_references_answer(old_command, gateway, reference):
    flags = ("--gateway", gateway.address, "--image", "wide.png", "--max-tokens", 8)
    printed = await old_command("ask", *flags, "What?")
    _, answer = reference.greedy("What?", [WIDE], 8)
    assert printed.splitlines() == f"{answer}\n".splitlines()


async def test_the_old_warm_and_cache_commands_fill_inspect_and_empty_todays_cache(
    old_command, gateway
):
    async def call(*arguments, status=0):
        flags = ("--gateway", gateway.address, "--json")
        return json.loads(await old_command(*arguments, *flags, status=status))

    warmed = await call("warm", "*.png", status=1)
    assert (warmed["encoded"], warmed["failed"]) == (2, 1)
    (replica,) = (await call("cache", "stats"))["replicas"]
    assert replica["redis"]["keys"] > 0
    assert (await call("cache", "rm", "tall.png"))["removed"] == [sha256(TALL)]
    found = await call("cache", "has", "wide.png", "tall.png", status=1)
    assert [image["in_redis"] for image in found["images"]] == [True, False]


async def test_todays_gateway_serves_with_the_old_tokenizer_and_encoder(
    services, old, tiny, reference
):
    gateway = await services.gateway(tiny, old.tokenizer.address, [old.encoder.address])
    await assert_prepares_as_the_reference(gateway.client, reference, WIDE)
    answer = await gateway.client.generate("What?", [WIDE], Sampling(8, temperature=0))
    assert answer.token_ids == reference.greedy("What?", [WIDE], 8)[0]
    await assert_administers_the_cache(gateway.client, TALL)
    with pytest.raises(InvalidImageError):
        await gateway.client.prepare("What?", [CUT])


async def test_an_old_peer_gets_no_image_options_which_it_would_drop(
    services, old, tiny, reference
):
    tokenizers = [old.tokenizer.address, (await services.tokenizer(tiny)).address]
    encoders = [old.encoder.address, (await services.encoder(tiny)).address]
    settings = {"backend": "none", "allow_request_image_options": True}
    mixed = await services.core(tiny, tokenizers, encoders, **settings)
    options = {"size": {"longest_edge": 60}}
    for seed in range(8):
        image = png(90, 40, seed)
        await prepare(mixed, [RequestImage(image, uuid=str(seed))], options)
        rows = (await prepare(mixed, [RequestImage(uuid=str(seed))], options)).embeddings[0].numpy()
        assert relative_error(rows, reference.embedding(image, **options)) < FLOAT32_PARITY


async def test_an_old_peer_gets_no_video(services, release, checkpoint, redis_server):
    model = checkpoint("qwen2_vl")
    with release.processes() as processes:
        old_encoder = processes.encoder(model, redis_server).ready()
        core = await services.core(model, encoders=[old_encoder.address], backend="none")
        with pytest.raises(MmstitchError, match="lacks the feature 'video'"):
            await prepare(core, [RequestVideo(clip(4))])
        encoders = [old_encoder.address, (await services.encoder(model)).address]
        mixed = await services.core(model, encoders=encoders, backend="none")
        for frames in range(4, 10):  # some of these belong to the old encoder
            assert (await prepare(mixed, [RequestVideo(clip(frames))])).videos[0].pieces == 2


async def test_the_old_gateway_serves_todays_client_with_todays_tokenizer_and_encoder(
    services, release, tiny, reference, redis_server
):
    tokenizer = await services.tokenizer(tiny)
    encoder = await services.encoder(tiny, redis_url=redis_server.url)
    with release.processes() as processes:
        gateway = processes.gateway(tiny, [tokenizer], [encoder])
        await asyncio.to_thread(gateway.ready)
        async with AsyncClient(gateway.address) as client:
            await assert_prepares_as_the_reference(client, reference, WIDE)
            await assert_administers_the_cache(client, TALL)
            with pytest.raises(InvalidImageError):
                await client.prepare("What?", [CUT])


@pytest.mark.parametrize(
    ("writer", "reader", "seed"), [("old", "todays", 302), ("todays", "old", 303)]
)
async def test_each_encoder_finds_the_images_and_tiles_that_the_other_wrote(
    services, old, tiny, writer, reader, seed
):
    encoders = {"old": old.encoder, "todays": await services.encoder(tiny, redis_url=old.redis.url)}
    writing, reading = [
        await services.gateway(
            tiny, old.tokenizer.address, [encoders[name].address], backend="none"
        )
        for name in (writer, reader)
    ]

    async def write(image):
        keys = old.redis.client.dbsize()
        prepared = await writing.client.prepare("", [image])
        keys += 1 + prepared.images[0].pieces  # the image's entry, and one for each tile
        await eventually(lambda: old.redis.client.dbsize() >= keys)
        return prepared.embeddings[0]

    old.redis.client.flushall()
    image = png(90, 40, seed)
    written = await write(image)
    read = await reading.client.prepare("", [image])
    assert (read.images[0].cache, read.embeddings[0]) == ("redis", written)

    image = png(30, 70, seed)
    written = await write(image)
    old.redis.client.delete(written.cache_key)
    read = await reading.client.prepare("", [image])
    assert (read.images[0].cache, read.images[0].pieces_encoded) == ("miss", 0)
    assert read.embeddings[0] == written
