"""`make soak`: twenty minutes of changing images, to see whether memory is flat after warm-up."""

import itertools
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import psutil

from bench.fleet import fleet
from mmstitch import Sampling, errors
from mmstitch_cli.bench.photos import photo
from tests.support.processes import Process
from tests.support.vllm import user

MINUTES = float(sys.argv[1]) if len(sys.argv) > 1 else 20
FLAT = 1.05
KINDS = ("prepare", "prepare", "http", "streamed", "abandoned", "broken")


def one_user(gateway: Process, seed: int, end: float) -> Counter[str]:
    """Each request has a new image of a new size, and one from earlier."""
    choose, counts = random.Random(seed), Counter[str]()
    earlier = [photo(seed, 64, 48)]
    url = f"http://127.0.0.1:{gateway.port}/v1/chat/completions"
    with httpx.Client(timeout=None, trust_env=False) as http:
        for number in itertools.count(seed * 10**7):
            if time.monotonic() > end:
                break
            new = photo(number, choose.randint(64, 1280), choose.randint(64, 960))
            images, kind = [new, choose.choice(earlier)], choose.choice(KINDS)
            earlier = [*earlier[-200:], new]
            if kind == "prepare":
                gateway.client.prepare("What?", images)
            elif kind == "abandoned":
                with closing(gateway.client.stream("What?", images, Sampling(50))) as events:
                    next(events)
            elif kind == "broken":
                with suppress(errors.InvalidImageError):
                    gateway.client.prepare("What?", [new[: len(new) // 2]])
            else:
                body = {"messages": [user(*images, "What?")], "max_tokens": 2}
                http.post(url, json=body | {"stream": kind == "streamed"}).raise_for_status()
            counts[kind] += 1
            time.sleep(0.2)
    return counts


def service_and_worker_megabytes(processes: dict[str, Process]) -> dict[str, float]:
    """Each service, and its largest media worker. Their number follows the peak of the load."""
    sizes = {}
    for name, process in processes.items():
        service, workers = psutil.Process(process.pid), [0]
        for worker in service.children():
            with suppress(psutil.NoSuchProcess):
                workers.append(worker.memory_info().rss)
        sizes[name] = service.memory_info().rss / 1e6
        if name in ("gateway", "encoder"):
            sizes[f"{name}'s worker"] = max(workers) / 1e6
    return sizes


def worker_counts(processes: dict[str, Process]) -> dict[str, int]:
    return {name: len(psutil.Process(one.pid).children()) for name, one in processes.items()}


def main() -> None:
    with fleet() as processes, ThreadPoolExecutor(2) as pool:
        end = time.monotonic() + 60 * MINUTES
        users = [pool.submit(one_user, processes["gateway"], seed, end) for seed in range(2)]
        samples = []
        workers_at_start = worker_counts(processes)
        while time.monotonic() < end and not any(user.done() for user in users):
            samples.append(service_and_worker_megabytes(processes))
            time.sleep(1)
        counts = sum((user.result() for user in users), Counter[str]())
        print(f"Child processes, from {workers_at_start} to {worker_counts(processes)}")
    print(f"{counts.total()} requests, none failed: {dict(counts)}")
    print("Median MB in each quarter; the first is the warm-up")
    size, worst = len(samples) // 4, 0.0
    for name in samples[0]:
        quarters = [
            statistics.median(s[name] for s in samples[i * size :][:size]) for i in range(4)
        ]
        worst = max(worst, growth := quarters[3] / quarters[1])
        print(f"  {name:<17}", *(f"{mb:7.1f}" for mb in quarters), f"  last / second {growth:.3f}")
    print(f"Most growth: {worst:.3f}x; target {FLAT}x: {'met' if worst <= FLAT else 'MISSED'}")


main()
