"""Runs the faults and the users side by side, and exits with 1 unless the fleet held."""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from bench.faults.fleet import Fleet
from bench.faults.users import Users
from mmstitch.runtime.memory_guard import MAX_UNCOLLECTED_BYTES
from tests.support import checkpoints

MAX_GROWTH = 1.1  # of a service's memory, from the second quarter of the run to the last
MIN_SECONDS_FOR_MEMORY = 300  # in a shorter run, the caches are still filling
# The gateway gets every bad file, and collects what those leave only when it adds up to this.
GARBAGE_MEGABYTES = {"gateway": MAX_UNCOLLECTED_BYTES / 1e6}
QUIET_SECONDS = 4  # after which idle connections to vLLM are closed
# Those that come with use and stay: media workers, and pooled connections to Redis.
MAX_MORE_FILES = 40


async def run(fleet: Fleet, users: Users, seconds: float, seed: int) -> dict[str, list[float]]:
    """Returns each surviving service's megabytes, second by second."""
    end = time.monotonic() + seconds
    work = asyncio.gather(
        users.run(end),
        asyncio.to_thread(fleet.harm_replicas, seed, end),
        asyncio.to_thread(fleet.harm_the_rest, seed, end),
    )
    samples: dict[str, list[float]] = {name: [] for name in fleet.survivors}
    while not work.done():
        for name, process in fleet.survivors.items():
            samples[name].append(psutil.Process(process.pid).memory_info().rss / 1e6)
        await asyncio.wait([work], timeout=1)
    await work
    return samples


def open_files(fleet: Fleet) -> dict[str, int]:
    time.sleep(QUIET_SECONDS)
    return {name: psutil.Process(p.pid).num_fds() for name, p in fleet.survivors.items()}


def still_held(fleet: Fleet) -> list[str]:
    """The load limits under which an idle service still counts something."""
    gauges = ("open_requests", "open_request_bytes", "generations", "embedding_bytes")
    gauges += ("queue_tokens", "decoded_bytes")
    return [
        f"the {name} ends with {line}"
        for name, process in fleet.survivors.items()
        for line in process.metrics().splitlines()
        if line.split()[0].removeprefix("mmstitch_") in gauges and float(line.split()[1])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        model = checkpoints.idefics3(Path(scratch, "model"), text_width=256)
        with Fleet(model, Path(scratch)) as fleet:
            fleet.start()
            users = Users(fleet, model, given.seed)
            files_before = open_files(fleet)
            samples = asyncio.run(run(fleet, users, given.seconds, given.seed))
            files_after = open_files(fleet)
            problems = users.tally.problems + still_held(fleet)
            for name, process in fleet.survivors.items():
                if "Traceback" in process.output:
                    problems.append(f"the {name} logged an exception:\n{process.output}")
                workers = len(psutil.Process(process.pid).children())
                size = len(samples[name]) // 4
                quarters = [statistics.median(samples[name][i * size :][:size]) for i in range(4)]
                print(
                    f"{name:<10} MB in each quarter: {', '.join(f'{mb:.0f}' for mb in quarters)}; "
                    f"open files: {files_before[name]}, then {files_after[name]}; {workers} workers"
                )
                is_long = given.seconds >= MIN_SECONDS_FOR_MEMORY
                allowed = MAX_GROWTH * quarters[1] + GARBAGE_MEGABYTES.get(name, 0)
                if is_long and quarters[3] > allowed:
                    problems.append(f"the {name}'s memory grows")
                if files_after[name] > files_before[name] + MAX_MORE_FILES:
                    problems.append(f"the {name}'s open files grow")

    print(f"Faults: {dict(fleet.faults)}")
    print(f"Requests: {dict(users.tally.outcomes)}")
    print(f"The slowest, in seconds: {dict(users.tally.slowest_seconds)}")
    print(*problems, f"{len(problems)} problems", sep="\n")
    sys.exit(bool(problems))


main()
