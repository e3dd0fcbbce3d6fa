"""`make bench-warm`: the speed of `mmstitch warm` beside release 0.1's, and its memory."""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

import psutil
import pyarrow as pa
from pyarrow import parquet

from bench import fast_model
from bench.report import verdict
from mmstitch import Client
from tests.support import checkpoints
from tests.support.pictures import as_file, picture, png
from tests.support.processes import MMSTITCH, RedisServer, environment, up
from tests.support.release import Release

ROUNDS = 5
ROW_COUNTS = (10_000, 100_000)
ROWS_PER_GROUP = 1000
NEW_TARGET, CACHED_TARGET, MEMORY_TARGET = 3, 5, 1.2


@dataclass(frozen=True)
class Run:
    """One whole command."""

    counts: dict[str, int]
    seconds: float
    peak_megabytes: float


@dataclass(frozen=True)
class Side:
    """One release's command, with that release's services and a Redis."""

    program: str
    variables: dict[str, str]
    gateway: str
    redis: RedisServer

    def warm(self, *arguments: object, kill_when: Callable[[], bool] = lambda: False) -> Run:
        command = [self.program, "warm", "--gateway", self.gateway, "--json", *map(str, arguments)]
        start, peak = time.perf_counter(), 0
        with (
            tempfile.TemporaryFile("w+") as log,
            psutil.Popen(
                command, env=environment(**self.variables), stdout=PIPE, stderr=log
            ) as run,
        ):
            while run.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, run.memory_info().rss)
                if kill_when():
                    run.kill()
                time.sleep(0.05)
            seconds = time.perf_counter() - start
            if run.returncode > 0:
                log.seek(0)
                raise SystemExit(log.read()[-2000:])
            return Run(json.loads(run.stdout.read() or "{}"), seconds, peak / 1e6)

    def encodes(self) -> int:
        with Client(self.gateway) as client:
            return sum(replica.encoder.misses for replica in client.cache_stats())


@contextmanager
def side(model: Path, release: Release | None = None) -> Iterator[Side]:
    program = str(release.launcher) if release else MMSTITCH
    variables = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}  # as when installed
    if release:
        variables["PYTHONPATH"] = release.path
    with RedisServer("redis-server") as redis:
        flags = ("--backend", "none", "--redis-url", redis.url)
        with up(model, *flags, program=program, **variables) as stack:
            yield Side(program, variables, stack.gateway, redis)


def thumbnail(seed: int) -> bytes:
    return png(48, 32, seed)


def small_photo(seed: int) -> bytes:
    return as_file(picture(256, 256, seed), "JPEG", quality=85)


ENDINGS = {thumbnail: ".png", small_photo: ".jpg"}


def speed(
    name: str, model: Path, release: Release, folder: Path, make: Callable[[int], bytes], count: int
) -> None:
    """Each round warms `count` new files, and then passes over them again."""
    folder.mkdir()
    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        sides = {
            "ours": stack.enter_context(side(model)),
            "0.1": stack.enter_context(side(model, release)),
        }
        for turn in range(ROUNDS):
            for index in range(count):
                (folder / f"{index}{ENDINGS[make]}").write_bytes(make(turn * count + index))
            os.sync()
            for label in reversed(sides) if turn % 2 else sides:
                for status in ("encoded", "cached"):
                    run = sides[label].warm(folder)
                    if run.counts[status] != count:
                        raise SystemExit(f"{label}: not all were {status}: {run.counts}")
                    seconds[label, status].append(run.seconds)
                sides[label].redis.client.flushall()
    for status, target in (("encoded", NEW_TARGET), ("cached", CACHED_TARGET)):
        ours, theirs = (count / statistics.median(seconds[label, status]) for label in sides)
        print(
            f"{name:<28}{status:<9}{ours:>6.0f} a second  release 0.1 {theirs:>5.0f}"
            f"{ours / theirs:>7.2f}x  target {target}x: {verdict(ours / theirs >= target)}",
            flush=True,
        )


def write_rows(path: Path, seeds: range) -> None:
    schema = pa.schema([("id", pa.int64()), ("image", pa.binary())])
    with parquet.ParquetWriter(path, schema) as writer:
        for start in range(0, len(seeds), ROWS_PER_GROUP):
            group = seeds[start : start + ROWS_PER_GROUP]
            writer.write_table(pa.table([list(group), list(map(thumbnail, group))], schema=schema))


def memory(model: Path, scratch: Path) -> None:
    """Each data set is killed half way, and resumed."""
    peaks = []
    with side(model) as ours:
        for count in ROW_COUNTS:
            rows, report = scratch / f"{count}.parquet", scratch / f"{count}.jsonl"
            write_rows(rows, range(count, 2 * count))
            arguments = (rows, "--report", report, "--keep-column", "id")
            ours.redis.client.flushall()
            before = ours.encodes()
            killed = ours.warm(
                *arguments, kill_when=lambda half=count // 2: ours.redis.client.dbsize() > half
            )
            resumed = ours.warm(*arguments)
            with report.open() as lines:
                ids = {json.loads(line)["id"] for line in lines}
            if ids != set(range(count, 2 * count)):
                raise SystemExit("the report does not have every row")
            peaks.append(max(killed.peak_megabytes, resumed.peak_megabytes))
            print(
                f"{count:>7} rows  peak {peaks[-1]:.1f} MB  "
                f"{resumed.counts['cached']} were cached when it resumed  "
                f"{ours.encodes() - before - count} encoded twice",
                flush=True,
            )
    ratio = peaks[1] / peaks[0]
    print(f"Memory: {ratio:.2f}x  target {MEMORY_TARGET}x: {verdict(ratio <= MEMORY_TARGET)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("speed", "memory"))
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        tiny = checkpoints.idefics3(scratch / "tiny", longest_edge=32)
        if only != "memory":
            release = Release(scratch / "release")
            speed("Thumbnails, tiny rows", tiny, release, scratch / "a", thumbnail, 5000)
            wide = fast_model.build(scratch / "wide")
            speed("256x256 JPEG, 2 MB of rows", wide, release, scratch / "b", small_photo, 1000)
        if only != "speed":
            memory(tiny, scratch)


main()
