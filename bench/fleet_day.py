"""A fleet's day: several users, two vLLM servers, and photos that mostly come back."""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench import stream_pause
from bench.fast_fleet import FastFleet, can_start_vllm, fast_fleet, question_about
from bench.options import Options
from bench.report import Report
from mmstitch_cli.bench.photos import photo

USERS = 8
SERVERS = 2
PHOTOS = 100
REQUESTS = 500  # so 80% of them repeat a photo
REQUESTS_A_TURN = 50  # the sides take turns, so that a busy moment weighs on both alike
REDIS_BYTES = 4 * 2**30
TARGET = 1.3


def run(options: Options, report: Report) -> None:
    if can_start_vllm("A fleet's day"):
        with fast_fleet(SERVERS, REDIS_BYTES) as fleet:
            stream_pause.compare(fleet, options, report)
            compare(fleet, options, report)


def compare(fleet: FastFleet, options: Options, report: Report) -> None:
    photos = [photo(options.seed + 20_000 + index) for index in range(PHOTOS)]
    day = [photos[index % PHOTOS] for index in range(REQUESTS)]
    random.Random(0).shuffle(day)

    def milliseconds(side: str, number: int, body: bytes) -> float:
        start = time.perf_counter()
        if side == "ours":
            fleet.ask_gateway(body)
        else:
            fleet.ask_stock(body, server=number % SERVERS)
        return (time.perf_counter() - start) * 1000

    times: dict[str, list[float]] = {"ours": [], "stock": []}
    with ThreadPoolExecutor(USERS) as users:
        for turn, start in enumerate(range(0, REQUESTS, REQUESTS_A_TURN)):
            images = day[start : start + REQUESTS_A_TURN]
            for side in reversed(times) if turn % 2 else times:
                bodies = [question_about([image]) for image in images]
                times[side] += users.map(partial(milliseconds, side), range(len(bodies)), bodies)

    ours, stock = times["ours"], times["stock"]
    work = "A fleet's day, mean first token"
    report.row(work, statistics.mean(ours), "stock vLLM", statistics.mean(stock), TARGET)
    report.row("  its 99th percentile", _p99(ours), "stock vLLM", _p99(stock), None)


def _p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100)[-1]
