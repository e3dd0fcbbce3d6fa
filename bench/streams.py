"""`make bench-streams`: one gateway, with its default limits, before a vLLM that does no work."""

import argparse
import asyncio
import re
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
import uvloop

from bench.fleet import variant
from bench.inputs import CHAT, QUESTION, chat_body
from bench.report import verdict
from bench.sink import cpu_seconds
from mmstitch_cli.bench.photos import photo
from tests.support import bare_vllm, checkpoints, needs
from tests.support.fleet import Processes
from tests.support.processes import Process, RedisServer, tree_megabytes
from tests.support.release import Release
from tests.support.vllm import user

TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]
PROMPT = "Tell me a story about a fleet. " * 30
OPENING_AT_ONCE = 16
# Streams, tokens a second in each, and whether they have tools.
KEPT_UP_WITH = [(100, 50, False), (1000, 5, False), (100, 20, True), (1000, 2, True)]
FALLING_BEHIND = [(1000, 30, False), (1000, 30, True)]  # release 0.1 would take many minutes
SECONDS = 15


@dataclass
class Reply:
    status: int
    first_seconds: float
    tokens: int = 0
    is_whole: bool = False


class Load:
    """Streams through one gateway."""

    def __init__(self, gateway: Process, http: aiohttp.ClientSession) -> None:
        self.gateway = gateway
        self._process = psutil.Process(gateway.pid)
        self._url = f"http://127.0.0.1:{gateway.port}{CHAT}"
        self.http = http
        self._opening = asyncio.Semaphore(OPENING_AT_ONCE)
        self.open_streams = 0

    @property
    def cpu_seconds(self) -> float:
        return cpu_seconds(self._process)

    async def stream(self, body: bytes) -> Reply:
        async with self._opening:
            start = time.perf_counter()
            response = await self.http.post(self._url, data=body)
        reply = Reply(response.status, time.perf_counter() - start)
        del body
        self.open_streams += 1
        chunks = [chunk async for chunk in response.content.iter_any()]
        self.open_streams -= 1
        text = b"".join(chunks)
        contents = (part.partition(b'"')[0] for part in re.split(rb'"content": ?"', text)[1:])
        reply.tokens = sum(map(len, contents))
        reply.is_whole = b'"length"' in text
        return reply


def story(tokens: int, rate: float, *parts: bytes, **fields: object) -> bytes:
    fields |= {"max_tokens": tokens, "token_seconds": 1 / rate, "stream": True}
    return chat_body([user(*parts, PROMPT)], **fields)


async def relay(load: Load, streams: int, rate: float, has_tools: bool) -> float:
    """All the streams open, and then all write for a while. Returns the tokens a CPU second."""
    fields, target = ({"tools": TOOLS}, 3000) if has_tools else ({}, 10_000)
    opening_seconds = 2 + streams / 80
    body = story(round(SECONDS * rate), rate, resume_at=time.time() + opening_seconds, **fields)
    before = load.cpu_seconds
    streaming = asyncio.gather(*(load.stream(body) for _ in range(streams)))
    await asyncio.sleep(opening_seconds)
    opened = load.cpu_seconds
    replies = await streaming
    figure = sum(reply.tokens for reply in replies) / (load.cpu_seconds - opened)
    whole = sum(reply.is_whole for reply in replies)
    print(
        f"{streams:>5} streams at {rate:g} tokens/s{', with tools' if fields else '':<13}"
        f"{figure:>8.0f} tokens a CPU second; {whole} whole, {_statuses(replies)}; "
        f"{(opened - before) / streams * 1000:.1f} ms to open each; "
        f"target {target}: {verdict(figure >= target and whole == streams)}",
        flush=True,
    )
    return figure


async def saturate(load: Load) -> None:
    """Streams of 200 tokens/s keep coming, far faster than one core can relay them."""
    body = story(2000, 200)
    tasks = []
    for _ in range(1000):
        tasks.append(asyncio.create_task(load.stream(body)))
        await asyncio.sleep(0.015)
    replies = await asyncio.gather(*tasks)
    served = [reply for reply in replies if reply.status == 200]
    whole = sum(reply.is_whole for reply in served)
    refusals = [reply.first_seconds for reply in replies if reply.status == 429] or [0]
    print(
        f"Saturated: {_statuses(replies)}; {whole} streams whole; "
        f"a refusal takes {statistics.median(refusals):.2f} s, at most {max(refusals):.2f} s; "
        f"vLLM was blamed {load.gateway.output.count('WARNING')} times",
        flush=True,
    )


async def hold_photos(load: Load, streams: int = 1000) -> None:
    """Each stream has a photo of 2.5 MB, of 20 in all, and outlasts the opening of the others."""
    file = photo(0)
    bodies = [story(90, 1, variant(file, number)) for number in range(20)]
    before = tree_megabytes(load.gateway)
    tasks = [asyncio.create_task(load.stream(bodies[i % 20])) for i in range(streams)]
    most_open = peak = 0
    while not all(task.done() for task in tasks):
        most_open = max(most_open, load.open_streams)
        peak = max(peak, tree_megabytes(load.gateway))
        await asyncio.sleep(0.25)
    replies = [task.result() for task in tasks]
    print(
        f"{streams} streams with a photo each: {most_open} open at once, {_statuses(replies)}; "
        f"the gateway grew from {before:.0f} to {peak:.0f} MB",
        flush=True,
    )


async def pause_beside_large_body(load: Load) -> None:
    """The longest that a health check waits while a body of 240 MB is read and parsed."""
    padded = [variant(photo(0, 64, 48), number) + bytes(45 * 10**6) for number in range(4)]
    body = chat_body([user(*padded, QUESTION)], stream=True, max_tokens=2)
    url, http = f"http://127.0.0.1:{load.gateway.port}", load.http

    async def pieces():
        for start in range(0, len(body), 2**18):
            yield body[start : start + 2**18]

    large = asyncio.create_task(http.post(url + CHAT, data=pieces()))
    longest = 0.0
    while not large.done():
        start = time.perf_counter()
        await (await http.get(url + "/healthz")).read()
        longest = max(longest, time.perf_counter() - start)
        await asyncio.sleep(0.005)
    await large.result().read()
    print(
        f"A body of {len(body) / 1e6:.0f} MB gets {large.result().status}, and the longest pause "
        f"beside it is {longest * 1000:.0f} ms"
    )


def _statuses(replies: list[Reply]) -> str:
    counts = Counter(reply.status for reply in replies)
    return " and ".join(f"{count} got {status}" for status, count in sorted(counts.items()))


@contextmanager
def fleet(is_release: bool = False) -> Iterator[Process]:
    """With `is_release`, the gateway is release 0.1's."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        RedisServer(needs.program("redis-server", "valkey-server")) as redis,
        Processes(OMP_NUM_THREADS=1, MALLOC_ARENA_MAX=2) as group,
    ):
        model = checkpoints.idefics3(Path(scratch))
        vllm = group.enter_context(bare_vllm.start(model, redis.url))
        peers = [group.serve("tokenizer", model)], [group.encoder(model, redis)]
        flags = ("--backend", "vllm", "--backend-url", vllm.url)
        # The one limit that the manifests lower.
        flags += ("--max-open-request-bytes", 2**29)
        starter = group
        if is_release:
            starter = group.enter_context(Release(Path(scratch, "release")).processes())
        yield starter.gateway(model, *peers, *flags).ready()


@asynccontextmanager
async def loading(is_release: bool = False) -> AsyncIterator[Load]:
    connector = aiohttp.TCPConnector(limit=0)
    with fleet(is_release) as gateway:
        async with aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout()
        ) as http:
            yield Load(gateway, http)


async def beside_release(load: Load) -> None:
    ours = [await relay(load, *case) for case in KEPT_UP_WITH]
    print("Release 0.1")
    async with loading(is_release=True) as release:
        theirs = [await relay(release, *case) for case in KEPT_UP_WITH]
    print("Ratios:", *(f"{a / b:.1f}x" for a, b in zip(ours, theirs, strict=True)))


async def falling_behind(load: Load) -> None:
    for case in FALLING_BEHIND:
        await relay(load, *case)


PARTS = {
    "relay": beside_release,
    "behind": falling_behind,
    "saturation": saturate,
    "photos": hold_photos,
    "large": pause_beside_large_body,
}


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parts = [PARTS[name] for name in parser.parse_args().parts]
    async with loading() as load:
        for part in parts:
            await part(load)


if __name__ == "__main__":
    uvloop.run(main())
