"""The commands and the client on video files, judged by transformers."""

import asyncio
import json
import re

import pytest
from safetensors import safe_open

from mmstitch import Chat, Client, Image, Sampling, Size, Video
from mmstitch.types.video import VideoInfo
from tests.cli.test_commands import assert_fails_in_one_line
from tests.support.clips import clip
from tests.support.pictures import png, sha256
from tests.support.processes import RedisServer, run, up
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.video_reference import VideoReference


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, phone = tmp_path_factory.mktemp("clips"), clip(90, "mov", rotation=90)
    (folder / "phone.mov").write_bytes(phone)
    (folder / "cut.mov").write_bytes(phone[: len(phone) // 2])
    (folder / "still.png").write_bytes(png(30, 70))
    return folder


@pytest.fixture(scope="module")
def gateway(checkpoint, redis_program):
    model = checkpoint("qwen2_5_vl")
    with RedisServer(redis_program) as redis, up(model, "--redis-url", redis.url) as stack:
        yield stack.gateway


def test_tokenize_prints_the_references_ids_with_videos_after_images(checkpoint, files):
    model = checkpoint("qwen2_5_vl")
    reference = VideoReference(model, fps=3)
    text = reference.text(Chat.question("What?", 1, 1))
    inputs = reference.inputs(text, [VideoInfo(90, 30, 3, Size(96, 64))], [png(30, 70)])
    flags = ("--video", "phone.mov", "--image", "30x70", "--video-options", "fps=3", "--json")
    printed = json.loads(run("tokenize", "--model", model, *flags, "What?", cwd=files).stdout)
    assert printed["token_ids"] == inputs["input_ids"][0].tolist()

    (image,), (video,) = printed["images"], printed["videos"]
    assert video.keys() == image.keys()
    assert video["sha256"] == sha256((files / "phone.mov").read_bytes())
    assert (video["width"], video["height"]) == (96, 64)
    (rows,) = video["placements"][0]["runs"]
    times = reference.position_ids(inputs)[0, rows["offset"] :][: rows["length"]]
    assert rows["position_times"] == sorted({*(times - times[0]).tolist()})


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("smolvlm", ("--video", "cut.mov"), "cut.mov: the MP4 or MOV file is cut short"),
        ("smolvlm", ("--video-options", "size=1"), "unknown video option 'size'"),
    ],
)
def test_tokenize_names_what_it_refuses(checkpoint, files, name, flags, cause):
    result = run("tokenize", "--model", checkpoint(name), *flags, "What?", cwd=files)
    assert_fails_in_one_line(result, cause)


def test_embed_takes_videos_among_images(checkpoint, files, tmp_path):
    model, out = checkpoint("qwen3_vl"), tmp_path / "rows.safetensors"
    flags = ("--model", model, "--dtype", "float32", "--out", out)
    assert run("embed", *flags, "phone.mov", "still.png", cwd=files).returncode == 0
    reference = VideoReference(model)
    expected = [reference.embedding((files / "phone.mov").read_bytes())]
    expected.append(Reference(model).embedding(png(30, 70)))
    with safe_open(out, "np") as saved:
        for index, rows in enumerate(expected):
            assert relative_error(saved.get_tensor(str(index)), rows) < FLOAT32_PARITY
        assert saved.metadata()["frames.0"] == ",".join(map(str, reference.videos.sampled[0]))


def test_the_client_and_ask_upload_a_video_once(checkpoint, gateway, files):
    phone, still = (files / "phone.mov").read_bytes(), png(30, 70)
    reference = VideoReference(checkpoint("qwen2_5_vl"))
    ids, text = reference.greedy(Chat.question("What?", 1, 1), [phone], 6, [still])
    with Client(gateway) as client:
        for video in (files / "phone.mov", phone, Video(sha256=sha256(phone))):
            answer = client.generate("What?", [still], Sampling(6, 0), videos=[video])
            assert answer.token_ids == ids
        assert client.uploaded_bytes == len(phone) + len(still)

        prepared = client.prepare("What?", [still], videos=[phone])
        assert prepared.prompt == client.tokenize("What?", [still], videos=[phone])
        rows = prepared.embeddings[1].numpy()
        assert relative_error(rows, reference.embedding(phone)) < FLOAT32_PARITY
        statuses = client.lookup([phone, Image(sha256=sha256(phone)), still])
        assert [status.in_memory for status in statuses] == [True, False, True]
        assert statuses[0].video == VideoInfo(90, 30, 3, Size(96, 64), rotation=90)

    flags = ("--video", "phone.mov", "--image", "still.png", "--max-tokens", 6, "--temperature", 0)
    asked = run("ask", "--gateway", gateway, *flags, "What?", cwd=files)
    assert asked.stdout == text + "\n"
    assert "phone.mov: cache memory, 0 of 3 pieces" in asked.stderr
    by_hash = run(
        "ask", "--gateway", gateway, "--video", sha256(phone), *flags[2:], "What?", cwd=files
    )
    assert by_hash.stdout == text + "\n"


def test_warm_and_cache_take_videos_as_they_take_images(gateway, tmp_path):
    def call(*arguments, status=0):
        result = run(*arguments, "--gateway", gateway, "--json", cwd=tmp_path)
        assert result.returncode == status, result.stderr
        return {name: value for name, value in json.loads(result.stdout).items() if value}

    good = {"a.mp4": clip(20), "no ending": clip(21, "matroska"), "b.png": png(31, 32)}
    (tmp_path / "clips").mkdir()
    for name, data in (good | {"cut.mp4": clip(22)[:999], "notes": b"text"}).items():
        (tmp_path / "clips" / name).write_bytes(data)
    dry = call("warm", "clips", "--dry-run", status=1)
    assert (dry["missing"], dry["failed"], dry["skipped"]) == (3, 1, 1)
    assert call("warm", "clips", "--report", "report", status=1)["encoded"] == 3
    again = call("warm", "clips", "--report", "report", status=1)
    assert (again["cached"], again["uploaded_bytes"]) == (3, 999)

    assert call("cache", "rm", "clips/a.mp4")["removed"] == [sha256(good["a.mp4"])]
    found = call("cache", "has", "clips/a.mp4", sha256(good["no ending"]), status=1)
    assert [file["in_redis"] for file in found["images"]] == [False, True]


async def test_encoders_without_video_fail_only_the_videos(
    services, checkpoint, redis_server, monkeypatch, tmp_path
):
    monkeypatch.setattr("mmstitch_encoder.video_intake.has_pyav", lambda: False)
    model = checkpoint("qwen2_5_vl")
    encoder = await services.encoder(model, redis_url=redis_server.url)
    gateway = await services.gateway(model, encoders=[encoder.address], backend="none")
    (tmp_path / "a.mp4").write_bytes(clip(4))
    (tmp_path / "b.png").write_bytes(png(30, 30))

    async def call(*arguments):
        return await asyncio.to_thread(run, *arguments, "--gateway", gateway.address, cwd=tmp_path)

    assert (await call("cache", "has", "b.png")).stdout == "b.png: not cached\n"
    warmed = await call("warm", "a.mp4", "b.png", "--concurrency", 1)
    assert "1 encoded, 0 cached, 0 skipped, 1 failed" in warmed.stdout
    assert re.search("a.mp4: .* lacks the feature 'video'", warmed.stderr)
