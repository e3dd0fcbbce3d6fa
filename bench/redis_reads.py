"""Reading an entry from Redis, as the encoder and the connector do, beside a bare read of it."""

import asyncio
import os

import redis
from mmstitch.entry import Entry, Key
from mmstitch.store.redis_store import open_store

from bench.measure import interleaved
from bench.options import Options
from bench.report import Report
from mmstitch import Dtype, Embedding, Size
from mmstitch.settings import RedisSettings


def run(options: Options, report: Report) -> None:
    store = open_store(RedisSettings(redis_url=options.redis_url))
    key = Key("bench", "bench", f"{options.seed:064x}")
    with asyncio.Runner() as loop, redis.Redis.from_url(options.redis_url, protocol=2) as bare:

        def bare_read(chunks: int) -> bytes:
            return b"".join(bare.hmget(str(key), range(chunks)))

        for megabytes in (1, 14, 42):
            data, shape = os.urandom(megabytes * 10**6), (100 * megabytes, 5000)
            embedding = Embedding(key.sha256, Size(1, 1), Dtype.BFLOAT16, shape, str(key), data)
            loop.run(store.put(key, Entry(embedding)))

            async def read() -> int:
                return len((await store.get(key)).embedding.data)

            chunks = loop.run(store.header(key)).chunks
            if not loop.run(read()) == len(bare_read(chunks)) == len(data):
                raise SystemExit("Redis gave another length")
            times = interleaved(
                {"ours": lambda _: loop.run(read()), "bare": bare_read}, [chunks] * 21
            )
            work = f"Read and verify {megabytes} MB from Redis"
            report.row(work, times["ours"], "a bare chunked read", times["bare"], 0.5)
        loop.run(store.remove(key))
        loop.run(store.close())
