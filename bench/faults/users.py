"""The users of the fault run. Each checks every reply against transformers' rows."""

import asyncio
import json
import random
import time
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import numpy as np

from bench.faults.fleet import KEYS, Fleet
from bench.inputs import CHAT, QUESTION, chat_body
from mmstitch import AsyncClient, errors
from tests.support import harmful
from tests.support.pictures import png
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.vllm import user

# A request may meet a hung replica, and then the next fault. One that takes this long has hung.
HUNG_SECONDS = 45
# A costly file must first use up its CPU time, on cores that the faults keep busy.
BAD_FILE_SECONDS = 180
_PICTURES = 150
_ROWS_PER_ITEM = 16  # of the tiny model's tiles
_TOKENS = 20


@dataclass
class Tally:
    """What the users saw."""

    outcomes: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    slowest_seconds: Counter[str] = field(default_factory=Counter)  # by outcome


class Users:
    def __init__(self, fleet: Fleet, model: Path, seed: int) -> None:
        self._fleet = fleet
        self._url = f"http://127.0.0.1:{fleet.front.port}{CHAT}"
        self._seed = seed
        choose, reference = random.Random(seed), Reference(model)
        files = [png(choose.randint(20, 400), choose.randint(20, 400), n) for n in range(_PICTURES)]
        self._pictures = [(file, reference.embedding(file)) for file in files]
        crashing = [files[0] + harmful.IN_HEADER, files[0] + harmful.IN_DECODE]
        broken = [files[0][: len(files[0]) // 2], b"not a picture"]
        self._bad_files = [*crashing, *broken, *(build() for build in harmful.COSTLY)]
        self.tally = Tally()

    async def run(self, end: float) -> None:
        """The heavy tenant has eight users and sends the bad files. The light one has two."""
        tenants = ["heavy"] * 8 + ["light"] * 2
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as self._http:
            users = [self._user(tenant, number, end) for number, tenant in enumerate(tenants)]
            await asyncio.gather(*users, self._bad_user(end))

    async def _user(self, tenant: str, number: int, end: float) -> None:
        choose = random.Random(f"{self._seed} {number}")
        kinds = [self._prepare, self._whole, self._streamed, self._streamed, self._abandoned]
        async with AsyncClient(self._fleet.front.address, api_key=KEYS[tenant]) as client:
            while time.monotonic() < end:
                pictures = choose.sample(self._pictures, choose.choice([1, 1, 2, 6]))
                # Bytes after a PNG's end give it a new hash, and the same rows.
                files = [file + choose.choice([b"", choose.randbytes(8)]) for file, _ in pictures]
                rows = [embedding for _, embedding in pictures]
                await self._record(choose.choice(kinds)(client, tenant, files, rows))
                await asyncio.sleep(choose.uniform(0, 0.6))

    async def _bad_user(self, end: float) -> None:
        choose = random.Random(f"{self._seed} bad")
        async with AsyncClient(self._fleet.front.address, api_key=KEYS["heavy"]) as client:
            while time.monotonic() < end:
                file = choose.choice(self._bad_files)
                if not file.endswith((harmful.IN_HEADER, harmful.IN_DECODE)):
                    file += choose.choice([b"", choose.randbytes(8)])
                elif choose.random() < 0.5:
                    file = file[:-15] + choose.randbytes(8) + file[-15:]
                await self._record(self._refused(client, file), BAD_FILE_SECONDS)
                await asyncio.sleep(choose.uniform(0, 4))

    async def _record(self, request, limit_seconds: float = HUNG_SECONDS) -> None:
        start = time.monotonic()
        try:
            async with asyncio.timeout(limit_seconds):
                outcome = await request
        except (TimeoutError, AssertionError, errors.MmstitchError, aiohttp.ClientError) as error:
            self.tally.problems.append(f"{time.strftime('%X')} {request.__name__}: {error!r}")
            return
        self.tally.outcomes[outcome] += 1
        seconds = round(time.monotonic() - start, 1)
        self.tally.slowest_seconds[outcome] = max(self.tally.slowest_seconds[outcome], seconds)

    async def _refused(self, client: AsyncClient, file: bytes) -> str:
        try:
            await client.prepare(QUESTION, [file])
        except (errors.InvalidImageError, errors.LimitExceededError):
            return "bad file refused"
        raise AssertionError("a bad file was served")

    async def _prepare(self, client: AsyncClient, tenant: str, files: list, rows: list) -> str:
        prepared = await client.prepare(QUESTION, files)
        for embedding, expected in zip(prepared.embeddings, rows, strict=True):
            assert relative_error(embedding.numpy(), expected) < FLOAT32_PARITY, "wrong rows"
        return "prepared"

    async def _abandoned(self, client: AsyncClient, tenant: str, files: list, rows: list) -> str:
        async with aclosing(client.stream(QUESTION, files)) as events:
            await anext(events)
        return "abandoned"

    async def _whole(self, client: AsyncClient, tenant: str, files: list, rows: list) -> str:
        reply = json.loads(await self._post(tenant, files, stream=False))
        _check_echo(reply["choices"][0]["message"]["content"], rows)
        return "answered"

    async def _streamed(self, client: AsyncClient, tenant: str, files: list, rows: list) -> str:
        start = time.monotonic()
        *events, done, _ = (await self._post(tenant, files, stream=True)).split("\n\n")
        *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
        text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
        port = _check_echo(text, rows)
        assert done == "data: [DONE]"
        if "error" not in last:
            assert last["choices"][0]["finish_reason"] == "length"
            return "streamed"
        outages = (outage for outage in self._fleet.outages if outage.port == port)
        assert any(start < outage.end for outage in outages), last
        return "stream lost with its server"

    async def _post(self, tenant: str, files: list, stream: bool) -> str:
        steering = {"echo_rows": True, "max_tokens": _TOKENS, "token_seconds": 0.03}
        body = chat_body([user(*files, QUESTION)], stream=stream, **steering)
        headers = {"Authorization": f"Bearer {KEYS[tenant]}"}
        async with self._http.post(self._url, data=body, headers=headers) as response:
            text = await response.text()
        assert response.status == 200, text
        return text


def _check_echo(text: str, rows: list[np.ndarray]) -> int:
    """Compare the rows that reached vLLM with the reference's. Returns that server's port."""
    echo, _ = json.JSONDecoder().raw_decode(text)
    joined = np.concatenate(rows)
    expected = joined.reshape(-1, _ROWS_PER_ITEM, joined.shape[1]).mean(1)
    assert np.shape(echo["means"]) == expected.shape, "wrong number of rows"
    assert relative_error(np.array(echo["means"]), expected) < FLOAT32_PARITY, "wrong rows"
    return echo["port"]
