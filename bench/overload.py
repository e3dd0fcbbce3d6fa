"""`make bench-overload`: new photos at the rate that a fleet can serve, then at ten times it."""

import asyncio
import base64
import itertools
import json
import statistics
import time
from collections import Counter

import httpx

from bench.fleet import fleet, megabytes, variant
from mmstitch import AsyncClient, Sampling, errors
from mmstitch_cli.bench.photos import photo
from tests.support.processes import Process

SECONDS = 30
OPEN_REQUESTS = 16
SAMPLES_PER_SECOND = 4  # of memory. One for each request would hold up the load.


class Load:
    """Requests from independent users: none waits for another. Every other one goes over HTTP."""

    def __init__(self, processes: dict[str, Process], http: httpx.AsyncClient, client: AsyncClient):
        self._processes, self._http, self._client = processes, http, client
        self._photo, self._numbers = photo(0, 2000, 1500), itertools.count()

    async def one(self) -> tuple[str, float]:
        number, start = next(self._numbers), time.perf_counter()
        image, outcome = variant(self._photo, number), "served"
        if number % 2:
            try:
                await self._client.generate("What?", [image], Sampling(1))
            except errors.MmstitchError as error:
                outcome = "refused" if isinstance(error, errors.OverloadedError) else error.reason
        else:
            part = {"type": "image_url", "image_url": "data:;base64,@"}
            body = json.dumps({"messages": [{"role": "user", "content": [part]}], "max_tokens": 1})
            content = body.encode().replace(b"@", base64.b64encode(image))
            status = (await self._http.post("/v1/chat/completions", content=content)).status_code
            outcome = {200: "served", 429: "refused"}.get(status, str(status))
        return outcome, time.perf_counter() - start

    async def capacity(self) -> float:
        async def user() -> int:
            count = 0
            while time.perf_counter() < start + SECONDS / 2:
                count += (await self.one())[0] == "served"
            return count

        start = time.perf_counter()
        return sum(await asyncio.gather(*(user() for _ in range(4)))) / (
            time.perf_counter() - start
        )

    async def offer(self, label: str, rate: float) -> float:
        """Returns the services' peak megabytes."""
        tasks, peak, start = [], 0.0, time.perf_counter()
        for index in range(int(rate * SECONDS)):
            await asyncio.sleep(start + index / rate - time.perf_counter())
            tasks.append(asyncio.create_task(self.one()))
            if index % int(rate / SAMPLES_PER_SECOND + 1) == 0:
                used = megabytes(self._processes)
                peak = max(peak, sum(used.values()) - used["redis"])
        duration = time.perf_counter() - start  # longer than planned if this process falls behind
        offered = len(tasks) / duration
        results = await asyncio.gather(*tasks)
        print(f"{label}: {offered:.1f} requests/s offered; peak memory {peak:.0f} MB")
        for outcome, count in Counter(outcome for outcome, _ in results).items():
            median = statistics.median(seconds for o, seconds in results if o == outcome)
            print(f"  {outcome:<8} {count:>5} {count / duration:5.1f}/s  median {median:.3f} s")
        return peak


async def main() -> None:
    # Without tiles, or the variants of one photo would be no work for the tower.
    with fleet(max_open_requests=OPEN_REQUESTS, tile_ttl_seconds=0) as processes:
        gateway = processes["gateway"]
        url, limits = f"http://127.0.0.1:{gateway.port}", httpx.Limits(max_connections=None)
        async with (
            httpx.AsyncClient(base_url=url, timeout=None, limits=limits, trust_env=False) as http,
            AsyncClient(gateway.address) as client,
        ):
            load = Load(processes, http, client)
            await load.capacity()  # fills the memory tier
            capacity = await load.capacity()
            usual = await load.offer("At capacity", capacity)
            first = await load.offer("Ten times", 10 * capacity)
            second = await load.offer("Ten times, again", 10 * capacity)
            await load.offer("Half of capacity, afterwards", capacity / 2)
    print(f"Memory at ten times: {first / usual:.2f}x that at capacity, then {second / usual:.2f}x")


asyncio.run(main())
