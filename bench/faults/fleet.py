"""The fleet of the fault run, and what is done to it."""

import math
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import redis

from tests.support import bare_vllm, harmful, needs
from tests.support.fleet import Processes
from tests.support.processes import Process, RedisServer, wait_until

KEYS = {"heavy": "heavy-key", "light": "light-key"}
REPLICAS = {"tokenizer": 2, "encoder": 3, "backend": 2}
HANG_SECONDS = 14
_PAUSE_SECONDS = 2


@dataclass
class Outage:
    """A time in which one vLLM server was dead or stopped."""

    port: int
    start: float
    end: float = math.inf


class Fleet(Processes):
    """One gateway and its peers. The first replica of each kind is never killed, only stopped."""

    def __init__(self, model: Path, scratch: Path) -> None:
        super().__init__(
            OMP_NUM_THREADS=1,
            MALLOC_ARENA_MAX=2,
            MMSTITCH_LOG_REQUESTS="false",
            PYTHONPATH=harmful.CRASHING,
            CRASH_LOG=scratch / "crashes",
        )
        self._model = model
        self.outages: list[Outage] = []
        self.faults = Counter[str]()

    def start(self) -> None:
        bounded = ("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru")
        program = needs.program("redis-server", "valkey-server")
        self.redis = self.enter_context(RedisServer(program, *bounded))
        small_cache = ("--memory-cache-bytes", 16 * 2**20)  # so that it is full early in the run
        self.replicas = {
            "tokenizer": [self.serve("tokenizer", self._model) for _ in range(2)],
            "encoder": [self.encoder(self._model, self.redis, *small_cache) for _ in range(3)],
            "backend": [self._vllm(index) for index in range(2)],
        }
        urls = ",".join(server.url for server in self.replicas["backend"])
        keys = ",".join(f"{name}:{key}" for name, key in KEYS.items())
        flags = ("--backend", "vllm", "--backend-url", urls, "--api-keys", keys)
        peers = self.replicas["tokenizer"], self.replicas["encoder"]
        self.front = self.gateway(self._model, *peers, *flags).ready()
        self.wait_until_whole()

    @property
    def survivors(self) -> dict[str, Process]:
        """The processes that live through the whole run."""
        firsts = {kind: self.replicas[kind][0] for kind in ("tokenizer", "encoder")}
        return {"gateway": self.front, **firsts}

    def wait_until_whole(self) -> None:
        expected = [f'mmstitch_peers{{peer="{kind}"}} {n}.0' for kind, n in REPLICAS.items()]
        wait_until(lambda: set(self.front.metrics().splitlines()) >= set(expected), "every replica")

    def harm_replicas(self, seed: int, end: float) -> None:
        """Kill or stop one replica at a time, so that a healthy one of its kind always exists."""
        choose = random.Random(seed)
        while True:
            faults = [(harm, kind) for harm in (self._kill, self._hang) for kind in REPLICAS]
            for harm, kind in choose.sample(faults, len(faults)):
                time.sleep(_PAUSE_SECONDS)
                if time.monotonic() > end:
                    return
                harm(kind, choose)

    def harm_the_rest(self, seed: int, end: float) -> None:
        """Harm Redis and the media workers, whatever else is going on."""
        choose = random.Random(seed)
        faults = [
            self._restart_redis,
            self._stop_redis,
            self._empty_redis,
            self._damage_entries,
            self._kill_worker,
        ]
        while True:
            for fault in choose.sample(faults, len(faults)):
                time.sleep(choose.uniform(2, 8))
                if time.monotonic() > end:
                    return
                fault(choose)
                self.faults[fault.__name__.strip("_").replace("_", " ")] += 1

    def _vllm(self, index: int, port: int | None = None) -> Process:
        """The second reads Redis as the connector does, and the first takes rows inline."""
        redis_url = self.redis.url if index else ""
        return self.enter_context(bare_vllm.start(self._model, redis_url, port))

    def _kill(self, kind: str, choose: random.Random) -> None:
        index = choose.randrange(0 if kind == "backend" else 1, REPLICAS[kind])
        process = self.replicas[kind][index]
        self.outages.append(outage := Outage(process.port, time.monotonic()))
        process.popen.kill()
        process.wait()
        time.sleep(_PAUSE_SECONDS)
        again = self._vllm(index, process.port) if kind == "backend" else self.again(process)
        self.replicas[kind][index] = again
        self.wait_until_whole()
        outage.end = time.monotonic()
        self.faults[f"kill {kind}"] += 1

    def _hang(self, kind: str, choose: random.Random) -> None:
        process = choose.choice(self.replicas[kind])
        self.outages.append(outage := Outage(process.port, time.monotonic()))
        process.popen.send_signal(signal.SIGSTOP)
        time.sleep(HANG_SECONDS)
        process.popen.send_signal(signal.SIGCONT)
        self.wait_until_whole()
        outage.end = time.monotonic()
        self.faults[f"hang {kind}"] += 1

    def _restart_redis(self, choose: random.Random) -> None:
        self.redis.process.popen.kill()
        time.sleep(choose.uniform(0, 3))
        self.redis.restart()

    def _stop_redis(self, choose: random.Random) -> None:
        self.redis.process.popen.send_signal(signal.SIGSTOP)
        time.sleep(choose.uniform(1, 6))
        self.redis.process.popen.send_signal(signal.SIGCONT)

    def _empty_redis(self, _: random.Random) -> None:
        self.redis.client.flushall()

    def _damage_entries(self, choose: random.Random) -> None:
        """Turn over one byte in the values of every entry."""
        client = self.redis.client
        for key in client.scan_iter():
            with suppress(redis.ResponseError):
                fields = client.hgetall(key)
                if fields:
                    name, values = max(fields.items(), key=lambda field: len(field[1]))
                    damaged = bytearray(values)
                    damaged[choose.randrange(len(damaged)) | 3] ^= 0x7F  # a float's exponent
                    client.hset(key, name, bytes(damaged))

    def _kill_worker(self, choose: random.Random) -> None:
        service = choose.choice([self.front, *self.replicas["encoder"]])
        with suppress(psutil.NoSuchProcess, IndexError):
            choose.choice(psutil.Process(service.pid).children()).kill()
