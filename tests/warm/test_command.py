"""`mmstitch warm` against real processes and a real Redis."""

import gzip
import io
import itertools
import json
import os
import re
import signal
import socket
import sys
import tarfile
import threading
import time
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import boto3
import pyarrow as pa
import pytest
from pyarrow import parquet

from mmstitch import Client
from mmstitch.media.workers import pool as media_workers
from mmstitch.media.workers.worker import Worker
from mmstitch.settings import WarmSettings
from mmstitch_cli.warm.command import warm as warm_command
from tests.support.clips import clip
from tests.support.pictures import SAMPLES, png, sha256
from tests.support.processes import (
    MMSTITCH,
    PATIENCE_SECONDS,
    Process,
    RedisServer,
    free_ports,
    run,
    up,
    wait_until,
)

SEEDS = itertools.count()


@pytest.fixture(scope="module")
def redis(redis_program):
    with RedisServer(redis_program) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(tiny, redis):
    # Warming's share of this queue is one image, so every run here also meets overload.
    flags = ("--backend", "none", "--redis-url", redis.url, "--max-queue-tokens", 2560)
    with up(tiny, *flags) as stack:
        yield stack.gateway


@pytest.fixture
def warm(gateway, tmp_path):
    def warm(*arguments, status=0, **options):
        result = run("warm", "--gateway", gateway, "--json", *arguments, cwd=tmp_path, **options)
        assert result.returncode == status, result.stderr
        warm.errors = result.stderr
        return {name: count for name, count in json.loads(result.stdout).items() if count}

    return warm


@pytest.fixture
def write(tmp_path):
    def write(name, data=None):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data := fresh() if data is None else data)
        return data

    return write


@pytest.fixture
def web(tmp_path):
    """Serves the test's folder. `sent` lists the paths whose bodies went out."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def copyfile(self, source, out):
            server.sent.append(self.path)
            server.agents.add(self.headers["User-Agent"])
            super().copyfile(source, out)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.sent, server.url = [], f"http://127.0.0.1:{server.server_port}"
        server.agents = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def fresh():
    return png(90, 90, next(SEEDS))


def tar(members, mode="w"):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode=mode) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def report(tmp_path):
    lines = map(json.loads, (tmp_path / "report").read_text().splitlines())
    return {line["source"]: line for line in lines}


def test_a_folder_is_warmed_past_its_other_and_broken_files(warm, write, gateway, tmp_path):
    good = [write(name) for name in ("in/a.png", "in/deep/é b.JPG", "in/no_ending")]
    for name in ("in/notes.txt", "in/.DS_Store", "in/._a.png"):
        write(name, b"\0\5\26\7 not an image")
    cut = write("in/cut.png", good[0][:-3000])
    page = write("in/page.jpg", (SAMPLES / "broken_html.jpg").read_bytes())
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")

    # One at a time, because an upload that meets overload is sent again.
    counts = warm("in", "--report", "report", "--concurrency", 1, status=1)
    sent = sum(map(len, good)) + len(cut) + len(page)
    assert counts == {"encoded": 3, "skipped": 3, "failed": 2, "uploaded_bytes": sent}
    assert "failed: in/cut.png: the PNG file is damaged" in warm.errors
    assert "files/s" in warm.errors or "s/ files" in warm.errors
    lines = report(tmp_path)
    assert len(lines) == 8
    assert (
        lines["in/a.png"].items()
        >= {"sha256": sha256(good[0]), "status": "encoded", "cause": None}.items()
    )
    assert (lines["in/page.jpg"]["status"], lines["in/page.jpg"]["cause"][:10]) == (
        "failed",
        "not a JPEG",
    )
    with Client(gateway) as client:
        assert [image.cache for image in client.prepare("", good).images] == ["redis"] * 3
    again = {"cached": 3, "skipped": 3, "failed": 2, "uploaded_bytes": len(cut) + len(page)}
    assert warm("in", "--concurrency", 1, status=1) == again


def test_files_globs_shards_and_lists_mix_and_a_missing_one_fails_alone(warm, write, web):
    for name in ("a [1].png", "g/x/b.png", "g/c.png", "lists/d.png", "e.png", "f.png", "w/g.png"):
        write(name)
    write("s.tar.gz", tar({"0.png": fresh(), "0.json": b"{}", "1": fresh()}, "w:gz"))
    write(
        "lists/l.csv",
        f"id;path\n1;d.png\n2;{web.url}/e.png\n3;{web.url}/no.png\n4;\n".encode("utf-16"),
    )
    sources = [
        "a [1].png",
        "g/**/*.png",
        "s.tar.gz",
        "lists/l.csv",
        "-",
        "typo.png",
        "none/*",
        "0.csv",
    ]
    write("0.csv", b"id,path\n")
    counts = warm(*sources, stdin="f.png\nw\\g.png\n", status=1)
    assert (counts["encoded"], counts["skipped"], counts["failed"]) == (9, 2, 4)
    for cause in (
        "no.png: the server answered 404",
        "typo.png: there is no such",
        "nothing matches",
        "0.csv: it lists nothing",
    ):
        assert cause in warm.errors


def test_less_usual_globs_tables_and_archives_lose_nothing(warm, write):
    for name in ("p/x/raw/a.png", "blobs/b", "c.png"):
        write(name)
    write("l.csv", b"Bild\nblobs/b\nc.png\n")
    whole = tar({"d.png": fresh(), "e.png": fresh()})
    write("s.tgz", gzip.compress(whole[:9000]) + gzip.compress(whole[9000:]))
    counts = warm("p/**/raw", "l.csv", "s.tgz")
    assert (counts.keys(), counts["encoded"]) == ({"encoded", "uploaded_bytes"}, 5)


def test_ctrl_c_does_not_wait_for_a_download_that_has_stalled(gateway):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        server.settimeout(PATIENCE_SECONDS)
        with Process("warm", "--gateway", gateway, url) as process, server.accept()[0]:
            process.popen.send_signal(signal.SIGINT)
            assert process.wait() != 0
            assert "failed:" not in process.output  # as the download would have, in the end
            assert "Traceback" not in process.output


def test_an_archive_that_was_cut_between_two_members_fails_until_it_is_mended(
    warm, write, tmp_path
):
    first = fresh()
    whole = tar({"a.png": first, "b.png": fresh()})
    write("s.tar", whole[: 512 + -(-len(first) // 512) * 512])
    counts = warm("s.tar", "--report", "report", status=1)
    assert (counts["encoded"], counts["failed"]) == (1, 1)
    assert "s.tar: the archive is damaged or cut short" in warm.errors
    write("s.tar", whole)
    warm("s.tar", "--report", "report")
    assert [line["status"] for line in report(tmp_path).values()] == ["cached", "encoded"]


def test_shards_cover_everything_once_counted_from_0_or_1(warm, write):
    for index in range(6):
        write(f"in/{index}.png")
    write("s.tar", tar({f"{index}.png": fresh() for index in range(6)}))
    shares = [warm("in", "s.tar", "--shard", f"{index}/2") for index in (0, 1, 2)]
    assert shares[0]["encoded"] + shares[1]["encoded"] == 12
    assert "cached" not in shares[1]
    assert shares[2] == {"cached": shares[0]["encoded"]}


def test_a_rerun_downloads_only_what_changed_or_left_the_cache(warm, write, web, gateway, tmp_path):
    images = {name: write(name) for name in ("same.png", "evicted.png", "changed.png")}
    member = fresh()
    write("s.tar", tar({"a.png": member, "a.txt": b"caption", "b.png": b"broken"}))
    arguments = [*(f"{web.url}/{name}" for name in [*images, "s.tar"]), "--report", "report"]
    assert warm(*arguments, status=1)["encoded"] == 4

    write("changed.png")
    os.utime(tmp_path / "changed.png", (time.time() + 60,) * 2)
    with Client(gateway) as client:
        client.evict([images["evicted.png"]])
        web.sent.clear()
        counts = warm(*arguments, status=1)
        assert sorted(web.sent) == ["/changed.png", "/evicted.png"]
        assert counts.items() >= {"encoded": 2, "cached": 2, "skipped": 1, "failed": 1}.items()
        client.evict([member])
    assert warm(*arguments, status=1)["encoded"] == 1
    assert len(report(tmp_path)) == 6


def test_a_report_that_was_cut_by_a_kill_is_used_and_another_file_is_not_overwritten(
    warm, write, gateway, tmp_path
):
    write("a.png")
    warm("a.png", "--report", "report")
    with (tmp_path / "report").open("a") as file:
        file.write('{"version": 1, "sour')
    assert warm("a.png", "--report", "report") == {"cached": 1}
    write("list.txt", b"a.png\n")
    refused = run("warm", "--gateway", gateway, "--report", "list.txt", "a.png", cwd=tmp_path)
    assert "will not overwrite list.txt: line 1" in refused.stderr
    assert (tmp_path / "list.txt").read_text() == "a.png\n"


def test_a_run_that_is_killed_resumes_where_it_was(warm, gateway, tmp_path):
    def encodes():
        with Client(gateway) as client:
            return client.cache_stats()[0].encoder.misses

    files = [png(30, 20, next(SEEDS)) for _ in range(150)]
    parquet.write_table(pa.table({"image": files}), tmp_path / "set.parquet", row_group_size=16)
    arguments = (tmp_path / "set.parquet", "--report", tmp_path / "report")
    before = encodes()
    with Process("warm", "--gateway", gateway, *arguments) as first:
        wait_until(lambda: encodes() >= before + 20, "the first images")
        first.popen.kill()
    recorded = (tmp_path / "report").read_text().count("\n")
    assert 0 < recorded < len(files)
    counts = warm(*arguments)
    assert counts["cached"] >= recorded
    assert counts["cached"] + counts["encoded"] == len(files)
    assert encodes() - before <= len(files) + 8  # what was in flight may be encoded again
    assert {line["sha256"] for line in report(tmp_path).values()} == set(map(sha256, files))


def test_a_dry_run_foretells_the_memory_and_stores_nothing(warm, write, redis):
    images = [write(f"in/{index}.png") for index in range(5)]
    write("in/copy.png", images[0])
    warm("in/4.png")
    before = set(redis.client.keys())
    counts = warm("in", "--dry-run")
    assert (counts["missing"], counts["cached"], set(redis.client.keys())) == (5, 1, before)
    warm("in")
    used = sum(
        redis.client.memory_usage(key, samples=0) for key in set(redis.client.keys()) - before
    )
    assert counts["needed_bytes"] == pytest.approx(used, rel=0.05)


def test_a_run_stops_before_it_would_evict_and_goes_on_if_allowed(warm, write, redis):
    for index in range(60):
        write(f"in/{index}.png")
    write("live.png")
    warm("live.png")
    live = set(redis.client.keys())
    limit = int((redis.client.info()["used_memory"] + 500_000) / 0.9)
    redis.client.config_set("maxmemory-policy", "allkeys-lru", "maxmemory", limit)
    try:
        counts = warm("in", "--concurrency", 2, status=1)
        assert "would push other entries out" in warm.errors.splitlines()[-1]
        assert 0 < counts["encoded"] == redis.client.dbsize() - len(live) < 60
        assert redis.client.info()["evicted_keys"] == 0
        counts = warm("in", "--concurrency", 2, "--allow-eviction")
        assert counts["encoded"] + counts.get("cached", 0) == 60
        assert redis.client.info()["evicted_keys"] > 0
    finally:
        redis.client.config_set("maxmemory-policy", "noeviction", "maxmemory", 0)


def test_an_entry_that_redis_did_not_take_is_failed(warm, write, redis):
    write("a.png")
    redis.client.config_set("maxmemory", 1)
    try:
        assert warm("a.png", "--allow-eviction", status=1).keys() == {"failed", "uploaded_bytes"}
        assert "a.png: the entry was not stored" in warm.errors
    finally:
        redis.client.config_set("maxmemory", 0)


def test_a_prefix_of_an_s3_server_is_warmed_and_not_downloaded_again(warm):
    port = free_ports()
    login = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    variables = {name.upper(): value for name, value in login.items()} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with Process(
        "-m", "moto.server", "-H", "127.0.0.1", "-p", port, program=sys.executable
    ) as server:
        server.wait_for("Running on")
        s3 = boto3.client("s3", "us-east-1", endpoint_url=variables["AWS_ENDPOINT_URL"], **login)
        s3.create_bucket(Bucket="photos")
        objects = {
            f"2026/{name}": fresh() for name in ("a.png", "may/é b.png", "trip [2020]//c.png")
        }
        objects |= {"2026/": b"", "2026/s.tar": tar({"d.png": fresh()}), "2025/old.png": fresh()}
        for key, data in objects.items():
            s3.put_object(Bucket="photos", Key=key, Body=data)

        def downloads():
            return len(re.findall(r"GET /photos/", server.output))

        assert warm("s3://photos/2026/", "--report", "report", **variables)["encoded"] == 4
        first = downloads()
        assert warm("s3://photos/2026", "--report", "report", **variables) == {"cached": 4}
        assert downloads() == first >= 4
        counts = warm(
            "s3://photos/202", "s3://photos/*/a.png", "s3://none/x", status=1, **variables
        )
        assert (counts["encoded"], counts["cached"], counts["failed"]) == (1, 5, 1)


def test_a_disk_too_full_for_the_index_ends_the_run_with_one_line_and_keeps_the_report(
    gateway, tmp_path
):
    fields = {"version": 1, "sha256": None, "status": "failed", "cause": "gone"}
    report = "".join(json.dumps(fields | {"source": f"{n:0200}"}) + "\n" for n in range(20_000))
    (tmp_path / "report.jsonl").write_text(report)
    command = f"ulimit -f 100; exec {MMSTITCH} warm --gateway {gateway} --report report.jsonl ."
    result = run("-c", command, program="sh", cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "cannot use the run's index" in line) == (1, True)
    assert (tmp_path / "report.jsonl").read_text() == report


def test_a_fleet_without_video_skips_the_videos_of_a_folder_and_fails_a_named_one(warm, write):
    write("photos/live.png")
    write("photos/live.mov", clip(4, "mov"))
    counts = warm("photos", "photos/live.mov", status=1)
    assert (counts["encoded"], counts["skipped"], counts["failed"]) == (1, 1, 1)
    assert "it is a video, and the gateway takes none" in warm.errors


def test_parquet_and_zip_come_over_http_and_the_report_keeps_the_users_ids(warm, web, tmp_path):
    images = [{"bytes": fresh(), "path": None} for _ in range(2)]
    parquet.write_table(pa.table({"sku": [7, 8], "image": images}), tmp_path / "set.parquet")
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.writestr("a.png", fresh())
    flags = (f"{web.url}/set.parquet", f"{web.url}/set.zip", "--keep-column", "sku")
    assert warm(*flags, "--report", "report")["encoded"] == 3
    assert warm(*flags, "--report", "report") == {"cached": 3}
    lines = map(json.loads, (tmp_path / "report").read_text().splitlines())
    ids = {line["id"]: line["sha256"] for line in lines if "id" in line}
    assert ids == {7: sha256(images[0]["bytes"]), 8: sha256(images[1]["bytes"])}
    assert {agent.partition("/")[0] for agent in web.agents} == {"mmstitch"}


def test_a_run_that_finds_no_image_says_why(warm, write):
    write("set/notes.pdf", b"%PDF")
    assert warm("set") == {"skipped": 1}
    assert "no image was found: all 1 file(s) were skipped, such as set/notes.pdf" in warm.errors


def test_each_row_that_names_a_file_has_its_id_in_the_report(warm, write, tmp_path):
    def ids_after(rows):
        write("set.csv", f"sku,path\n{rows}".encode())
        warm("set.csv", "--keep-column", "sku", "--report", "report", "--concurrency", 1, status=1)
        lines = map(json.loads, (tmp_path / "report").read_text().splitlines())
        return sorted((line["id"], line["source"]) for line in lines)

    write("a.png")
    rows = "1,a.png\n2,lost.png\n3,a.png\n4,a.png\n5,a.png\n6,lost.png\n"
    expected = [tuple(row.split(",")) for row in rows.split()]
    assert ids_after(rows) == ids_after(rows) == expected
    assert ids_after("7,a.png\n8,lost.png\n") == [("7", "a.png"), ("8", "lost.png")]


def test_a_dry_run_starts_two_media_workers_at_most(gateway, write, tmp_path, monkeypatch):
    for number in range(16):
        write(f"set/{number}.png")
    started = []
    media_workers.close_idle()
    monkeypatch.setattr(media_workers, "Worker", lambda kind: started.append(kind) or Worker(kind))
    warm_command(WarmSettings.load(gateway=gateway), [str(tmp_path / "set")], dry_run=True)
    assert 0 < len(started) <= 2
