"""The longest pause in running streams, while another request brings 100 MB of rows."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import httpx

from bench.fast_fleet import FastFleet, question_about
from bench.inputs import post
from bench.options import Options
from bench.report import Report
from mmstitch_cli.bench.photos import photo
from tests.support.processes import wait_until

PHOTOS = 3  # square, so that each has 1,024 rows of 32 kB
PHOTO_SIDE = 3456
ROUNDS = 7
COMPLETIONS = "/v1/completions"


def compare(fleet: FastFleet, options: Options, report: Report) -> None:
    pauses: dict[str, list[float]] = {"ours": [], "stock": [], "text": []}
    for turn in range(ROUNDS):
        first_seed = options.seed + 30_000 + turn * PHOTOS
        images = [photo(first_seed + index, PHOTO_SIDE, PHOTO_SIDE) for index in range(PHOTOS)]
        for image in images:
            fleet.client.warm(image, allow_eviction=True)
        body = question_about(images)
        # The prefill is a pause too, so a text of the same length shows the least there can be.
        text = b'{"max_tokens": 1, "prompt": %a}' % ([turn + 10] * (PHOTOS * 1024))
        requests = {
            "ours": lambda body=body: fleet.ask_gateway(body, "redis"),
            "stock": lambda body=body: fleet.ask_stock(body),
            "text": lambda text=text: post(fleet.vllm_urls[0] + COMPLETIONS, text),
        }
        for side in reversed(requests) if turn % 2 else requests:
            pauses[side].append(_longest_pause(fleet, requests[side]))
    ours, stock, text = map(statistics.median, pauses.values())
    report.row("Longest pause while 100 MB of rows load", ours, "stock vLLM", stock, None)
    report.row("", ours, "a text as long", text, None)


def _longest_pause(fleet: FastFleet, request: Callable[[], object]) -> float:
    """In milliseconds, in any server's stream: the gateway chooses the request's server."""
    with ExitStack() as held:
        streams = [held.enter_context(_streaming(url)) for url in fleet.vllm_urls]
        start = time.perf_counter()
        request()
        end = time.perf_counter()
        wait_until(lambda: all(arrivals[-1] > end for arrivals in streams), "the streams to go on")
    gaps = (b - a for arrivals in streams for a, b in pairwise(arrivals) if b > start and a < end)
    return max(gaps) * 1000


@contextmanager
def _streaming(url: str) -> Iterator[list[float]]:
    """A running stream. The list gains the time at which each of its tokens arrives."""
    arrivals: list[float] = []
    is_over = threading.Event()
    body = {"prompt": [5, 6], "max_tokens": 4000, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}

    def listen() -> None:
        with httpx.stream(
            "POST", url + COMPLETIONS, json=body, timeout=60, trust_env=False
        ) as reply:
            for _ in reply.raise_for_status().iter_raw():
                arrivals.append(time.perf_counter())
                if is_over.is_set():
                    return

    with ThreadPoolExecutor(1) as thread:
        listening = thread.submit(listen)
        try:
            wait_until(lambda: len(arrivals) > 5 or listening.done(), "a stream to begin")
            yield arrivals
        finally:
            is_over.set()
            listening.result()
