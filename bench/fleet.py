"""A small fleet for the load benchmarks: real processes, with a tiny tower and wide rows."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support import checkpoints, needs
from tests.support.fleet import Processes
from tests.support.processes import Process, RedisServer, tree_megabytes


@contextmanager
def fleet(**settings: object) -> Iterator[dict[str, Process]]:
    """By name. An embedding is about 0.7 MB."""
    variables = {f"MMSTITCH_{name.upper()}": value for name, value in settings.items()}
    variables |= {"OMP_NUM_THREADS": 1, "MALLOC_ARENA_MAX": 2, "MMSTITCH_LOG_REQUESTS": "false"}
    bounded = ("--maxmemory", "128mb", "--maxmemory-policy", "allkeys-lru")
    with (
        tempfile.TemporaryDirectory() as scratch,
        RedisServer(needs.program("redis-server", "valkey-server"), *bounded) as redis,
        Processes(**variables) as group,
    ):
        model = checkpoints.idefics3(Path(scratch), text_width=1536)
        tokenizer = group.serve("tokenizer", model)
        encoder = group.encoder(model, redis, "--memory-cache-bytes", 64 * 2**20)
        gateway = group.gateway(model, [tokenizer], [encoder], "--backend", "local").ready()
        yield {
            "gateway": gateway,
            "tokenizer": tokenizer,
            "encoder": encoder,
            "redis": redis.process,
        }


def megabytes(processes: dict[str, Process]) -> dict[str, float]:
    return {name: tree_megabytes(process) for name, process in processes.items()}


def variant(jpeg: bytes, number: int) -> bytes:
    """A file with another hash. Decoders ignore what follows the picture."""
    return jpeg + b"%d" % number
