"""The gateway's own cost: for a tenth turn at a real embedding size, and for a cached image."""

import time
from concurrent.futures import ThreadPoolExecutor

from bench.inputs import CHAT, QUESTION, chat_body, post, screenshot
from bench.measure import interleaved
from bench.options import Options
from bench.report import Report
from bench.sink import WIDTH, cpu_seconds, stack, wide_model
from bench.slow_tower import history
from mmstitch import Client, Image, Sampling
from tests.support.pictures import sha256
from tests.support.processes import Process
from tests.support.vllm import user

ROWS = 14 * 10**6 // (4 * WIDTH)
TURNS, REQUESTS, USERS = 11, 1000, 8


def run(options: Options, report: Report) -> None:
    pages = [screenshot(options.seed + 500 + index) for index in range(10)]
    body = chat_body(history(pages))
    with wide_model() as model:
        with (
            stack(options, model, ROWS, "inline") as a,
            stack(options, model, ROWS, "connector") as b,
        ):
            stacks = {"inline": a, "connector": b}
            sides = {name: lambda _, s=s: post(s.url + CHAT, body) for name, s in stacks.items()}
            interleaved(sides, range(2))  # encodes them
            before = {name: cpu_seconds(s.services["gateway"]) for name, s in stacks.items()}
            times = interleaved(sides, range(TURNS))
            print(f"Turn 10, ten cached images of 14 MB, in a body of {len(body) / 1e6:.1f} MB")
            for name, up in stacks.items():
                cpu = (cpu_seconds(up.services["gateway"]) - before[name]) / TURNS * 1000
                print(
                    f"  {name:<10}{times[name]:7.1f} ms, {cpu:5.0f} ms of the gateway's CPU, "
                    f"{up.sink.received / 1e6:6.2f} MB to vLLM"
                )
        with stack(options, model, 256, "connector") as up:
            _cached_rate(up, pages[0])


def _cached_rate(up: Process, page: bytes) -> None:
    post(up.url + CHAT, chat_body([user(page, QUESTION)]))
    message = user(QUESTION)
    message["content"].append({"type": "image_url", "image_url": {"url": f"sha256:{sha256(page)}"}})
    body = chat_body([message])
    named = Image(sha256=sha256(page))
    gateway = up.services["gateway"]
    print(f"One cached image by its hash, by connector, with {USERS} users")
    with Client(up.gateway) as client, ThreadPoolExecutor(USERS) as users:
        frontends = {
            "HTTP": lambda _: post(up.url + CHAT, body),
            "gRPC": lambda _: client.generate(QUESTION, [named], Sampling(1)),
        }
        for frontend, ask in frontends.items():
            start, before = time.perf_counter(), cpu_seconds(gateway)
            list(users.map(ask, range(REQUESTS)))
            seconds, cpu = time.perf_counter() - start, cpu_seconds(gateway) - before
            print(
                f"  {frontend:<10}{REQUESTS / seconds:7.0f} requests/s here; "
                f"{REQUESTS / cpu:.0f} for each second of the gateway's CPU"
            )
