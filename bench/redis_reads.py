"""Reading and checking an entry, as the encoder and the connector do, beside a bare read of it."""

import asyncio
import os
import socket
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from bench.measure import interleaved
from bench.options import Options
from bench.report import Report
from mmstitch import Dtype, Size
from mmstitch.cache.entry import Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.cache.redis.fields import split_chunks
from mmstitch.cache.redis.tier import open_redis
from mmstitch.memory.arena import Arena
from mmstitch.settings import RedisSettings
from mmstitch.types.results import EmbeddingHeader

ROW_BYTES = 2**15
TARGETS = {30: None, 880: 1 / 1.5, 3072: None}  # by the entry's rows
ROUNDS = 41
WINDOWS = (1, 4, 1000)  # how many chunks a bare read asks for ahead; the fastest counts


def run(options: Options, report: Report) -> None:
    tier = open_redis(RedisSettings(redis_url=options.redis_url))
    arena = Arena.private(2 * max(TARGETS) * ROW_BYTES)
    key = Key("bench", "bench", f"{options.seed:064x}")
    url = urlsplit(options.redis_url)
    with asyncio.Runner() as loop, socket.create_connection((url.hostname, url.port)) as bare:
        bare.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for rows, target in TARGETS.items():
            data = memoryview(os.urandom(rows * ROW_BYTES))
            shape = (rows, ROW_BYTES // Dtype.BFLOAT16.itemsize)
            embedding = EmbeddingHeader(key.sha256, Size(1, 1), Dtype.BFLOAT16, shape, str(key))
            loop.run(tier.put(key, Entry(EntryHeader(embedding), data)))

            async def read() -> int:
                return len((await tier.get(key, arena.allocate)).data)

            if loop.run(tier.get(key, arena.allocate)).data != data:
                raise SystemExit("Redis gave other bytes")
            sides = {f"bare {n}": _bare_read(bare, key, split_chunks(data), n) for n in WINDOWS}
            times = interleaved(sides | {"ours": lambda _: loop.run(read())}, range(ROUNDS))
            ours = times.pop("ours")
            work = f"Read and check {len(data) / 1e6:.0f} MB from Redis"
            report.row(work, ours, "a bare read", min(times.values()), target)
        loop.run(tier.remove(key))
        loop.run(tier.close())


def _bare_read(
    connection: socket.socket, key: Key, chunks: Sequence[memoryview], window: int
) -> Callable[[object], None]:
    """From the socket into reused buffers, with no parsing and no checksum."""
    commands = [f"HGET {key} {index}\r\n".encode() for index in range(len(chunks))]
    buffers = [bytearray(b"$%d\r\n%b\r\n" % (len(chunk), chunk)) for chunk in chunks]

    def read(_: object) -> None:
        connection.sendall(b"".join(commands[:window]))
        for index, buffer in enumerate(buffers):
            connection.recv_into(buffer, len(buffer), socket.MSG_WAITALL)
            if index + window < len(commands):
                connection.sendall(commands[index + window])

    return read
