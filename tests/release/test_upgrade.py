"""Release 0.1's client, commands and services work with today's, as they must during an upgrade.

Release 0.1 runs in subprocesses, and today's services in the test's own process.
"""

import asyncio
import itertools
import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from safetensors.numpy import load_file

from mmstitch import AsyncClient, Chat, Image, Message, Sampling, Video
from mmstitch.errors import (
    IncompatibleError,
    InvalidImageError,
    InvalidRequestError,
    MmstitchError,
    UnavailableError,
    UnsupportedError,
)
from mmstitch.runtime.rpc.channels import open_channel
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.types.prompt import ToolReference
from mmstitch.v1.encoder_pb2 import StoreRequest
from mmstitch.v1.encoder_pb2_grpc import EncoderServiceStub
from mmstitch.v1.tokenizer_pb2_grpc import TokenizerServiceStub
from mmstitch_gateway.core.request_files import RequestImage, RequestVideo
from mmstitch_gateway.replicas.ranking import rank
from tests.support.api_requests import AGENTS_MESSAGES, AGENTS_RESPONSES
from tests.support.clips import clip
from tests.support.fleet import Processes
from tests.support.message_shapes import IMAGE, SHAPES, asking
from tests.support.pictures import as_file, data_url, picture, png, sha256
from tests.support.processes import RedisServer, free_ports, run
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.release import Release
from tests.support.services import as_caller, eventually, prepare
from tests.support.stand_in import StandIn

WIDE, TALL = png(90, 40, seed=301), png(30, 70, seed=301)
CUT = TALL[:-1000]
FORMATS = Path(__file__).parents[1] / "data" / "image_formats"
CHAT = "/v1/chat/completions"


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

    only_old = await services.core(tiny, tokenizers[1], encoders[:1], **settings)
    with pytest.raises(IncompatibleError, match=r"encoder at .* 'image_options'; upgrade it"):
        await prepare(only_old, [RequestImage(WIDE)], options)


async def test_an_old_peer_gets_no_video(services, release, checkpoint, redis_server):
    model = checkpoint("qwen2_vl")
    with release.processes() as processes:
        old_tokenizer = processes.serve("tokenizer", model)
        old_encoder = processes.encoder(model, redis_server).ready()
        core = await services.core(model, encoders=[old_encoder.address], backend="none")
        with pytest.raises(MmstitchError, match="lacks the feature 'video'"):
            await prepare(core, [RequestVideo(clip(4))])
        encoders = [old_encoder.address, (await services.encoder(model)).address]
        mixed = await services.core(model, encoders=encoders, backend="none")
        for frames in range(4, 10):  # some of these belong to the old encoder
            assert (await prepare(mixed, [RequestVideo(clip(frames))])).videos[0].pieces == 2

        core = await services.core(model, old_tokenizer.ready().address, encoders, backend="none")
        with pytest.raises(IncompatibleError, match=r"tokenizer at .* lacks the feature 'video'"):
            await prepare(core, [RequestVideo(clip(4))])


async def test_behind_old_peers_a_request_gets_todays_prompt_or_is_told_what_to_upgrade(
    services, old, tiny
):
    server = await services.enter_async_context(StandIn(tiny).running())
    settings = {"backend": "vllm", "backend_url": [server.url], "allow_request_image_options": True}
    todays = await services.gateway(tiny, **settings)
    mixed = await services.gateway(tiny, old.tokenizer.address, [old.encoder.address], **settings)

    async def outcome(gateway, route, body):
        """The prompt that reaches vLLM, or the error's message."""
        response = await gateway.http.post(route, content=json.dumps({"model": str(tiny), **body}))
        if not response.is_success:
            return response.json()["error"]["message"]
        return response.json() if route.endswith("tokenize") else server.generated[-1]["token_ids"]

    def image(**fields):
        return {"messages": asking({"type": "image_url", "image_url": data_url(WIDE)} | fields)}

    requests = {name: (CHAT, {"messages": written}) for name, (written, _) in SHAPES.items()}
    requests |= {
        "Messages": ("/v1/messages", AGENTS_MESSAGES | {"max_tokens": 8}),
        "Responses": ("/v1/responses", AGENTS_RESPONSES),
        "Completions": ("/v1/completions", {"prompt": "What"}),
        "a text's IDs": ("/tokenize", {"prompt": "What"}),
        "a text from IDs": ("/detokenize", {"tokens": [40]}),
        "image options": (CHAT, image() | {"mm_processor_kwargs": {"size": {"longest_edge": 60}}}),
        "a uuid with its file": (CHAT, image(uuid="wide")),
        "a uuid alone": (CHAT, image(uuid="wide", image_url=None)),
    }
    # Release 0.1 took this one too, and goes on giving it the prompt that it always has.
    written, _ = SHAPES["a later developer turn"]
    as_system = [*written[:-1], written[-1] | {"role": "system"}]
    expected = {"a later developer turn": await outcome(todays, CHAT, {"messages": as_system})}
    to_upgrade = {}
    for name, request in requests.items():
        right = expected.get(name) or await outcome(todays, *request)
        assert not isinstance(right, str), right
        got = await outcome(mixed, *request)
        if got != right:
            assert "upgrade it" in got, name
            to_upgrade[name] = next(k for k in ("tokenizer", "encoder") if f"the {k} at" in got)
    assert to_upgrade == {
        "a reference to a tool, which the template passes over": "tokenizer",
        "Responses": "tokenizer",
        "Completions": "tokenizer",
        "a text's IDs": "tokenizer",
        "a text from IDs": "tokenizer",
        "image options": "tokenizer",
        "a uuid alone": "encoder",
    }


async def test_a_chat_that_the_old_template_code_refuses_is_told_to_upgrade(
    services, release, checkpoint
):
    model = checkpoint("deepseek_v41")
    chat = Chat(
        [Message("user", "Paint.")], tools=[{"type": "function", "function": {"name": "f"}}]
    )
    with release.processes() as processes:
        old_tokenizer = processes.serve("tokenizer", model)
        encoders = [(await services.encoder(model)).address]
        todays = await services.gateway(model, encoders=encoders, backend="none")
        assert (await todays.client.tokenize(chat)).token_ids
        mixed = await services.gateway(model, old_tokenizer.address, encoders, backend="none")
        with pytest.raises(InvalidRequestError, match=r"tokenizer at .* release 0\.1.* upgrade it"):
            await mixed.client.tokenize(chat)


@pytest.mark.parametrize(
    "settings",
    [{}, {"tokenizer_mode": "transformers"}],
    ids=["no new settings", "transformers' mode"],
)
async def test_an_old_tokenizer_is_the_last_resort_and_none_at_all_beside_new_settings(
    services, old, tiny, settings
):
    tokenizer = await services.tokenizer(tiny, **settings)
    tokenizers = [old.tokenizer.address, tokenizer.address]
    mixed = await services.gateway(tiny, tokenizers, [old.encoder.address], backend="none")
    later = Chat([Message("user", "What?"), Message("developer", "Be brief.")])
    first = Chat([Message("system", "Be brief."), Message("user", "What?")])
    await eventually(lambda: peer_count(mixed, "tokenizer", 2))
    expected = (await mixed.client.tokenize(first)).token_ids
    for _ in range(20):  # a tokenizer is chosen at random
        assert (await mixed.client.tokenize(later)).token_ids == expected

    await tokenizer.stop()
    if settings:
        with pytest.raises(IncompatibleError, match=r"release 0\.1.*--tokenizer-mode.* upgrade it"):
            await mixed.client.tokenize(first)
    else:
        assert (await mixed.client.tokenize(first)).token_ids == expected


async def test_a_peer_that_has_gone_is_sent_no_newer_field_until_it_declares_it_again(
    services, old, tiny
):
    """It may be back as release 0.1 before the gateway's next health check."""
    tokenizer = await services.tokenizer(tiny)
    mixed = await services.core(tiny, tokenizer.address, [old.encoder.address], backend="none")
    (peer,) = mixed._tokenizers.healthy
    await tokenizer.stop()
    await eventually(lambda: peer.problem)
    peer._stub.Tokenize = TokenizerServiceStub(
        await services.enter_async_context(open_channel(old.tokenizer.address))
    ).Tokenize
    chat = Chat([Message("user", "Hi")])
    with as_caller():
        assert (await mixed.tokenize(chat, [], Stopwatch())).token_ids
        with pytest.raises(UnavailableError):
            await mixed.tokenize(replace(chat, add_special_tokens=True), [], Stopwatch())


async def peer_count(gateway, peer, count):
    """For the gateway that started last: they share one process, and so their gauges."""
    return f'mmstitch_peers{{peer="{peer}"}} {count}' in (await gateway.http.get("/metrics")).text


def owned_by(owner, encoders, make):
    """The first file, of those that `make` gives for a seed, that belongs to this encoder."""
    files = map(make, itertools.count(400))
    return next(file for file in files if rank(sha256(file), encoders)[0] == owner)


def fax(seed):
    return as_file(picture(96, 40, seed).convert("1"), "TIFF", dpi=(204, 98))


def jpeg_with_no_end(seed):
    """Only a comment varies, because Pillow reads some pictures even without the end marker."""
    return as_file(picture(48, 40, 400), "JPEG", comment=str(seed))[:-2]


def padded(name):
    """Makes files that show this one's picture, and whose hashes differ."""
    return lambda seed: (FORMATS / name).read_bytes() + bytes(seed)


# Release 0.1 refuses the first three, gives the fax another size, and washes HDR out.
NEWLY_READ = {
    "an icon": lambda seed: as_file(picture(48, 48, seed), "ICO"),
    "a JPEG with no end": jpeg_with_no_end,
    "a PPM": lambda seed: as_file(picture(48, 40, seed), "PPM"),
    "a fax": fax,
    "an HDR PNG": padded("hdr_pq.png"),
    "an HDR HEIC": padded("ramp_hlg.heic"),
}


async def test_a_file_that_the_old_encoder_misreads_goes_to_a_newer_one_or_says_to_upgrade(
    services, old, tiny
):
    encoder = await services.encoder(tiny, redis_url=old.redis.url)
    encoders = [old.encoder.address, encoder.address]
    only_old, todays, mixed = [
        await services.gateway(tiny, old.tokenizer.address, pool, backend="none")
        for pool in (encoders[:1], None, encoders)
    ]
    await eventually(lambda: peer_count(mixed, "encoder", 2))
    for name, make in NEWLY_READ.items():
        file = owned_by(old.encoder.address, encoders, make)
        with pytest.raises(MmstitchError, match=r"encoder at .* release 0\.1.* upgrade it"):
            await only_old.client.prepare("", [file])
        assert not (await only_old.client.lookup([file]))[0].size, f"it cached {name}"
        expected = (await todays.client.prepare("", [file])).embeddings[0]
        assert (await mixed.client.prepare("", [file])).embeddings[0] == expected, name
        await eventually(lambda: old.redis.client.exists(expected.cache_key))  # noqa: B023
        assert (await only_old.client.prepare("", [file])).embeddings[0] == expected, name

    damaged = owned_by(old.encoder.address, encoders, lambda seed: png(30, 70, seed)[:-1000])
    with pytest.raises(InvalidImageError, match=r"damaged or cut short$"):
        await mixed.client.prepare("", [damaged])


async def test_warming_with_only_old_encoders_fails_just_the_files_that_they_misread(
    services, old, tiny, tmp_path
):
    gateway = await services.gateway(
        tiny, old.tokenizer.address, [old.encoder.address], backend="none"
    )
    misread = [make(2000) for make in NEWLY_READ.values()]
    report, *failures = await gateway.client.warm_batch([png(50, 40, 2000), *misread])
    assert report.cache == "miss"
    for name, failure in zip(NEWLY_READ, failures, strict=True):
        assert isinstance(failure, InvalidImageError), name
        assert re.search(r"encoder at .* release 0\.1.* upgrade it", str(failure)), name

    sound = png(50, 40, 2001)
    names = [f"{index}.png" for index in range(len(misread) + 1)]
    for name, file in zip(names, [*misread, sound], strict=True):
        (tmp_path / name).write_bytes(file)
    flags = ("--gateway", gateway.address, "--json")
    warmed = json.loads((await asyncio.to_thread(run, "warm", *names, *flags, cwd=tmp_path)).stdout)
    assert (warmed["encoded"], warmed["failed"]) == (1, len(misread))
    statuses = await gateway.client.lookup([*misread, sound])
    assert [status.in_redis for status in statuses] == [False] * len(misread) + [True]


async def test_after_a_rollback_todays_entries_serve_but_a_fax_must_be_removed(
    services, release, old, tiny
):
    encoder = await services.encoder(tiny, redis_url=old.redis.url)
    todays = await services.gateway(tiny, encoders=[encoder.address], backend="none")
    files = {name: make(3000) for name, make in NEWLY_READ.items()}
    for file in files.values():
        await todays.client.warm(file)
    with release.processes() as processes:
        gateway = processes.gateway(tiny, [old.tokenizer], [old.encoder])
        await asyncio.to_thread(gateway.ready)
        client = await services.enter_async_context(AsyncClient(gateway.address))
        a_fax = files.pop("a fax")
        for name, file in files.items():
            expected = (await todays.client.prepare("", [file])).embeddings[0]
            assert (await client.prepare("", [file])).embeddings[0] == expected, name
        with pytest.raises(InvalidImageError, match="displayed at 96x83, not 96x40"):
            await client.prepare("", [a_fax])
        await client.evict([a_fax])
        assert (await client.prepare("", [a_fax])).embeddings[0].image_size == (96, 40)


async def test_a_fax_that_the_old_encoder_has_cached_is_encoded_anew_when_its_file_comes(
    services, old, tiny
):
    encoder = await services.encoder(tiny, redis_url=old.redis.url)
    encoders = [old.encoder.address, encoder.address]
    file = owned_by(old.encoder.address, encoders, lambda seed: fax(1000 + seed))
    async with open_channel(old.encoder.address) as channel:  # as an old gateway does
        await EncoderServiceStub(channel).Store(StoreRequest(image={"data": file}))
    mixed = await services.core(tiny, old.tokenizer.address, encoders, backend="none")
    with as_caller():
        assert (await mixed.cache.lookup(sha256(file))).size == (96, 40)
    prepared = await prepare(mixed, [RequestImage(file)])
    assert (prepared.images[0].tier, prepared.embeddings[0].image_size) == ("miss", (96, 83))


async def test_beside_an_old_encoder_the_store_is_warmed_and_serves_by_hash(
    services, old, tiny, reference, tmp_path
):
    encoder = await services.encoder(tiny, redis_url=old.redis.url, store_url=str(tmp_path))
    encoders = [old.encoder.address, encoder.address]
    mixed = await services.gateway(tiny, old.tokenizer.address, encoders, backend="none")
    await eventually(lambda: peer_count(mixed, "encoder", 2))
    image = owned_by(old.encoder.address, encoders, lambda seed: png(50, 40, seed))
    await mixed.client.warm(image)
    old.redis.client.flushall()
    assert (await mixed.client.lookup([image]))[0].in_store
    prepared = await mixed.client.prepare("", [Image(sha256=sha256(image))])
    assert prepared.images[0].tier == "store"
    assert (
        relative_error(prepared.embeddings[0].numpy(), reference.embedding(image)) < FLOAT32_PARITY
    )
    await mixed.client.evict([image])
    assert not list(tmp_path.rglob("*.safetensors"))

    await encoder.stop()
    with pytest.raises(IncompatibleError, match=r"cannot warm .* store; upgrade it"):
        await mixed.client.warm(image)
    assert (await mixed.client.prepare("", [image])).images[0].tier == "miss"


async def test_the_old_gateway_serves_todays_client_and_peers_and_drops_nothing_of_theirs(
    services, release, tiny, reference, redis_server, files
):
    tokenizer = await services.tokenizer(tiny)
    encoder = await services.encoder(tiny, redis_url=redis_server.url, store_url=str(files / "s"))
    todays = await services.gateway(tiny, tokenizer.address, [encoder.address], backend="none")
    server = await services.enter_async_context(StandIn(tiny).running())
    with release.processes() as processes:
        backend = ("--backend", "vllm", "--backend-url", server.url)
        gateway = processes.gateway(tiny, [tokenizer], [encoder], *backend)
        await asyncio.to_thread(gateway.ready)
        client = await services.enter_async_context(AsyncClient(gateway.address))
        await assert_prepares_as_the_reference(client, reference, WIDE)
        await assert_administers_the_cache(client, TALL)
        with pytest.raises(InvalidImageError):
            await client.prepare("What?", [CUT])

        flags = ("--gateway", gateway.address, "--json")
        warmed = await asyncio.to_thread(run, "warm", "tall.png", *flags, cwd=files)
        assert json.loads(warmed.stdout)["encoded"] == 1
        redis_server.client.flushall()
        (report,) = (await client.prepare("", [Image(sha256=sha256(TALL))])).images
        assert (report.cache, report.tier) == ("redis", "redis")  # it knows no `store`

        for name in ("an icon", "a fax"):  # it has no way to say that it is too old
            with pytest.raises(InvalidImageError):
                await client.prepare("", [NEWLY_READ[name](0)])

        with pytest.raises(IncompatibleError, match="lacks the feature 'warm_batch'; upgrade it"):
            await client.warm_batch([WIDE])
        await assert_refuses_newer_calls(client, "lacks the feature")
        # With gateways of both releases under one name, each call may reach either.
        client.info = partial(with_features, todays.client, "video")
        await assert_refuses_newer_calls(client, r"has a replica of release 0\.1.* upgrade it")

        video = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
        lone_uuid = {"type": "image_url", "image_url": None, "uuid": "wide"}
        options = {"messages": asking(IMAGE), "mm_processor_kwargs": {"size": {"longest_edge": 60}}}
        server.generated.clear()
        async with httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{gateway.port}", trust_env=False
        ) as http:
            for body in ({"messages": asking(video)}, {"messages": asking(lone_uuid)}, options):
                assert (await http.post(CHAT, json=body)).status_code == 400
            assert not server.generated
            assert (await http.post(CHAT, json={"messages": asking(IMAGE)})).is_success


async def with_features(client, *features):
    info = await client.info()
    return replace(info, features=info.features + features)


async def assert_refuses_newer_calls(client, message):
    video = Video(clip(4))
    special = Chat([Message("user", "Hi")], add_special_tokens=True)
    found = Chat([Message("user", [ToolReference("read")])])
    for call in (
        partial(client.tokenize, "What?", videos=[video]),
        partial(client.prepare, "What?", [WIDE], videos=[video]),
        lambda: anext(client.stream("What?", videos=[video])),
        partial(client.generate, special),
        partial(client.tokenize, found),
        partial(client.warm, video),
        partial(client.lookup, [video]),
    ):
        with pytest.raises(UnsupportedError, match=message):
            await call()


def test_an_old_service_stops_at_a_new_family_or_flag(release, checkpoint, tiny):
    for arguments, cause in [
        (("tokenizer", "--model", checkpoint("internvl")), "unsupported type 'internvl'"),
        (("tokenizer", "--model", tiny, "--tokenizer-mode", "transformers"), "--tokenizer-mode"),
        (("encoder", "--model", tiny, "--store-url", "store"), "--store-url"),
    ]:
        result = release.command("serve", *arguments, "--port", free_ports())
        assert result.returncode != 0
        assert cause in result.stderr


def test_an_old_service_passes_over_a_new_settings_variable(release, tiny, tmp_path):
    """So after a rollback of the images alone, those settings are off, with no error."""
    variables = {"MMSTITCH_STORE_URL": tmp_path / "store", "MMSTITCH_TOKENIZER_MODE": "any"}
    with Processes(release.launcher, PYTHONPATH=release.path, **variables) as processes:
        for service in [processes.serve(name, tiny) for name in ("tokenizer", "encoder")]:
            service.ready()
    assert not (tmp_path / "store").exists()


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
