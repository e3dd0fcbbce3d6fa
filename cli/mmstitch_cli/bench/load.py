"""Sends the requests, and sums up how they went."""

import asyncio
import json
import random
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import typer
from tqdm import tqdm

from mmstitch import AsyncClient, CacheResult, MmstitchError, Sampling, Size
from mmstitch.errors import OverloadedError, UnsupportedError
from mmstitch.settings import ClientSettings
from mmstitch_cli.bench.photos import photo
from mmstitch_cli.clients import client_options

_MAX_KNOWN_IMAGES = 8


@dataclass(frozen=True)
class LoadPlan:
    """The requests that `mmstitch bench` sends."""

    requests: int
    concurrency: int
    repeat_share: float
    size: Size
    max_tokens: int


@dataclass
class _Tally:
    served: list[tuple[CacheResult, float]] = field(default_factory=list)  # with milliseconds
    refused: int = 0
    failures: list[MmstitchError] = field(default_factory=list)


def run(settings: ClientSettings, plan: LoadPlan, as_json: bool) -> None:
    tally, seconds = asyncio.run(_load(settings, plan))
    figures = _figures(tally, seconds)
    print(json.dumps(figures) if as_json else _describe(figures))
    if tally.failures:
        raise MmstitchError(
            f"{len(tally.failures)} request(s) failed; the first: {tally.failures[0]}"
        )


async def _load(settings: ClientSettings, plan: LoadPlan) -> tuple[_Tally, float]:
    repeats = round(plan.requests * plan.repeat_share)
    async with AsyncClient(settings.gateway, **client_options(settings)) as client:
        # Before the clock starts. It also shows early whether the gateway takes such a request.
        known = _photos(max(1, min(repeats, _MAX_KNOWN_IMAGES)), plan.size)
        for image in _progress("Caching the images to repeat", known):
            try:
                await _ask(client, image, plan)
            except UnsupportedError:
                typer.echo("The gateway runs no language model: stopping at embeddings", err=True)
                plan = replace(plan, max_tokens=0)
                await _ask(client, image, plan)
        images = [known[index % len(known)] for index in range(repeats)]
        images += _photos(plan.requests - repeats, plan.size)
        random.shuffle(images)

        tally = _Tally()
        unsent = iter(_progress("Sending", images))  # shared by the users
        start = time.perf_counter()

        async def user() -> None:
            for image in unsent:
                sent = time.perf_counter()
                try:
                    source = await _ask(client, image, plan)
                    tally.served.append((source, (time.perf_counter() - sent) * 1000))
                except OverloadedError:
                    tally.refused += 1
                except MmstitchError as error:
                    tally.failures.append(error)

        await asyncio.gather(*(user() for _ in range(min(plan.concurrency, plan.requests))))
        return tally, time.perf_counter() - start


async def _ask(client: AsyncClient, image: bytes, plan: LoadPlan) -> CacheResult:
    question = f"Question {secrets.token_hex(4)}: what is in this picture?"
    if not plan.max_tokens:
        return (await client.prepare(question, [image])).images[0].cache
    answer = await client.generate(question, [image], Sampling(plan.max_tokens))
    return answer.summary.images[0].cache


def _photos(count: int, size: Size) -> list[bytes]:
    """Random photos: new on every run, or an earlier run would have cached them."""
    return [photo(secrets.randbits(64), *size) for _ in _progress("Making images", range(count))]


def _progress(what: str, items: Sequence[Any]) -> Iterable[Any]:
    return tqdm(items, what, leave=False, disable=None)


def _figures(tally: _Tally, seconds: float) -> dict[str, Any]:
    def percentiles(values: Sequence[float]) -> dict[str, float] | None:
        if not values:
            return None
        return {f"p{rank}": round(float(np.percentile(values, rank)), 1) for rank in (50, 99)}

    hits = [ms for source, ms in tally.served if source is not CacheResult.MISS]
    misses = [ms for source, ms in tally.served if source is CacheResult.MISS]
    sources = Counter(source for source, _ in tally.served)
    return {
        "served": len(tally.served),
        "refused": tally.refused,
        "failed": len(tally.failures),
        "seconds": round(seconds, 3),
        "requests_per_second": round(len(tally.served) / seconds, 2),
        "hit_rate": round(len(hits) / len(tally.served), 4) if tally.served else None,
        "cache": {source: sources[source] for source in CacheResult},
        "latency_ms": {
            "all": percentiles(hits + misses),
            "hits": percentiles(hits),
            "misses": percentiles(misses),
        },
    }


def _describe(figures: dict[str, Any]) -> str:
    lines = [
        "{served} served, {refused} refused for load, {failed} failed, in {seconds:.1f} s",
        "Throughput  {requests_per_second} requests/s",
    ]
    lines = [line.format(**figures) for line in lines]
    if figures["served"]:
        sources = ", ".join(f"{n} {source}" for source, n in figures["cache"].items() if n)
        lines.append(f"Hit rate    {figures['hit_rate']:.1%} of those served ({sources})")
    for name, times in figures["latency_ms"].items():
        if times:
            lines.append(f"{name.capitalize():<12}p50 {times['p50']} ms, p99 {times['p99']} ms")
    return "\n".join(lines)
