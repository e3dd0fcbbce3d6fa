"""Reading and checking an entry from a folder, as an encoder does, beside a bare read of it."""

import asyncio
import os
import tempfile
from pathlib import Path

from bench.measure import interleaved
from bench.options import Options
from bench.redis_reads import ROUNDS, ROW_BYTES, TARGETS
from bench.report import Report
from mmstitch import Dtype, Size
from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.files.paths import path_of
from mmstitch.cache.files.tier import open_store
from mmstitch.cache.keys import Key
from mmstitch.memory.arena import Arena
from mmstitch.settings import StoreSettings
from mmstitch.types.results import EmbeddingHeader


def run(options: Options, report: Report) -> None:
    arena = Arena.private(2 * max(TARGETS) * ROW_BYTES)
    key = Key("bench", "bench", f"{options.seed:064x}")
    with asyncio.Runner() as loop, tempfile.TemporaryDirectory() as folder:
        tier = open_store(StoreSettings(store_url=folder), key.fingerprint)
        path = Path(folder, path_of(key))
        for rows, target in TARGETS.items():
            data = memoryview(os.urandom(rows * ROW_BYTES))
            shape = (rows, ROW_BYTES // Dtype.BFLOAT16.itemsize)
            embedding = EmbeddingHeader(key.sha256, Size(1, 1), Dtype.BFLOAT16, shape, str(key))
            loop.run(tier.put(key, Entry(EntryHeader(embedding), data)))
            if loop.run(tier.get(key, arena.allocate)).data != data:
                raise SystemExit("the store gave other bytes")
            buffer = bytearray(path.stat().st_size)

            async def read() -> int:
                return len((await tier.get(key, arena.allocate)).data)

            def bare_read(_: object, buffer: bytearray = buffer) -> None:
                """From the page cache into a reused buffer, with no checksum."""
                with path.open("rb", buffering=0) as file:
                    file.readinto(buffer)

            sides = {"bare": bare_read, "ours": lambda _: loop.run(read())}
            times = interleaved(sides, range(ROUNDS))
            work = f"Read and check {len(data) / 1e6:.0f} MB from a folder"
            report.row(work, times["ours"], "a bare read", times["bare"], target)
