"""`make bench-memory`: each service's peak under the worst that two tenants may send.

The settings are the base manifests'. A peak counts the media workers, and stands beside what the
table in docs/deploy.md allows.
"""

import asyncio
import os
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp
import grpc
import yaml
from PIL import Image

from bench.inputs import CHAT, QUESTION, chat_body
from bench.report import verdict
from mmstitch import AsyncClient, errors
from mmstitch.settings import EncoderSettings, GatewaySettings, TokenizerSettings
from tests.support import bare_vllm, checkpoints, harmful, memory_table, oversize
from tests.support.fleet import Processes
from tests.support.pictures import as_file, png
from tests.support.processes import Process, tree_megabytes
from tests.support.vllm import user

KUSTOMIZATION = Path(__file__).parents[1] / "deploy" / "k8s" / "base" / "kustomization.yaml"
KEYS = ("key-a", "key-b")
MIB = 2**20


class Floods:
    """Each flood returns how its requests ended. The second tenant starts after the first."""

    def __init__(self, gateway: Process, http: aiohttp.ClientSession) -> None:
        self._gateway, self._http = gateway, http

    async def largest_http_bodies(self) -> list[str]:
        files = [png(20, 9, seed) + bytes(47 * MIB) for seed in range(4)]
        body = chat_body([user(*files, QUESTION)])
        return await self._from_both(12, lambda key, _: self._post(key, body))

    async def largest_grpc_requests(self) -> list[str]:
        request = oversize.over_grpc([png(20, 9, seed) + bytes(63 * MIB) for seed in range(4)])
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(self._gateway.address, options) as channel:
            generate = channel.unary_stream("/mmstitch.v1.GatewayService/Generate")

            async def call(key: str, _: int) -> str:
                replies = generate(request, metadata=[("authorization", f"Bearer {key}")])
                with suppress(grpc.RpcError):
                    _ = [reply async for reply in replies]
                return (await replies.code()).name

            return await self._from_both(12, call) + await self._from_both(3, call)

    async def largest_pictures(self) -> list[str]:
        """256 megapixels with alpha, in the format that takes the most memory to decode."""
        picture = Image.new("RGBA", (16_000, 16_000), (200, 90, 30, 128))
        file = await asyncio.to_thread(as_file, picture, "WEBP", lossless=True, method=0)
        del picture
        return await self._from_both(2, lambda key, n: self._prepare(key, [file + bytes(2 * n)]))

    async def costly_files(self) -> list[str]:
        files = [build() for build in harmful.COSTLY]
        bombs = [file.ljust(63 * MIB, b"\0") for file in files[:2]]  # a long file may take more
        escaped = {"type": "image_url", "image_url": harmful.escaped_data_url()}
        body = chat_body([{"role": "user", "content": [escaped]}])

        def send(key: str, number: int):
            if number >= 11:
                return self._post(key, body)
            return self._prepare(key, [(files + bombs * 3)[number] + bytes(number)])

        return await self._from_both(13, send)

    async def longest_prompts(self) -> list[str]:
        body = chat_body([user("a b, " * (MIB // 5 - 100))])
        return await self._from_both(24, lambda key, _: self._post(key, body))

    async def _from_both(self, count: int, send) -> list[str]:
        tasks = []
        for key in KEYS:
            tasks += [asyncio.create_task(send(key, number)) for number in range(count)]
            await asyncio.sleep(1)
        return await asyncio.gather(*tasks)

    async def _post(self, key: str, body: bytes) -> str:
        async def pieces():
            for start in range(0, len(body), MIB):
                yield body[start : start + MIB]

        url = f"http://127.0.0.1:{self._gateway.port}{CHAT}"
        headers = {"Authorization": f"Bearer {key}"}
        async with self._http.post(url, data=pieces(), headers=headers) as response:
            return str(response.status)

    async def _prepare(self, key: str, files: list[bytes]) -> str:
        async with AsyncClient(self._gateway.address, api_key=key) as client:
            try:
                await client.prepare(QUESTION, files)
            except errors.MmstitchError as error:
                return error.reason
        return "OK"


async def measure(services: dict[str, Process]) -> dict[str, float]:
    """Each service's highest peak, in megabytes."""
    highest = dict.fromkeys(services, 0.0)
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http:
        floods = Floods(services["gateway"], http)
        for name in (name for name in vars(Floods) if not name.startswith("_")):
            flood = asyncio.create_task(getattr(floods, name)())
            peaks = await asyncio.to_thread(_peaks_during, flood, services)
            highest = {service: max(highest[service], peaks[service]) for service in services}
            figures = "".join(f"{service:>11} {peak:5.0f}" for service, peak in peaks.items())
            print(f"{name.replace('_', ' '):<22}{figures} MB  {dict(Counter(flood.result()))}")
    return highest


def _peaks_during(flood: asyncio.Task, services: dict[str, Process]) -> dict[str, float]:
    peaks = dict.fromkeys(services, 0.0)
    while not flood.done():
        peaks = {name: max(peaks[name], tree_megabytes(p)) for name, p in services.items()}
        time.sleep(0.02)
    return peaks


def main() -> None:
    literals = yaml.safe_load(KUSTOMIZATION.read_text())["configMapGenerator"][0]["literals"]
    variables = dict(line.split("=") for line in literals if line.startswith("MMSTITCH_MAX_"))
    with (
        tempfile.TemporaryDirectory() as scratch,
        Processes(OMP_NUM_THREADS=2, MALLOC_ARENA_MAX=2, **variables) as group,
    ):
        model = checkpoints.idefics3(Path(scratch))
        vllm = group.enter_context(bare_vllm.start(model))
        tokenizer, encoder = group.serve("tokenizer", model), group.serve("encoder", model)
        flags = ("--backend", "vllm", "--backend-url", vllm.url)
        flags += ("--api-keys", "a:key-a,b:key-b")
        gateway = group.gateway(model, [tokenizer], [encoder], *flags).ready()
        peaks = asyncio.run(
            measure({"gateway": gateway, "tokenizer": tokenizer, "encoder": encoder})
        )

    os.environ.update(variables)
    given = {"model": "any", "port": 1}
    allowed = {
        "gateway": memory_table.gateway(
            GatewaySettings.load(**given, tokenizer="a:1", encoder="a:1")
        ),
        "tokenizer": memory_table.tokenizer(TokenizerSettings.load(**given), context_length=2048),
        "encoder": memory_table.encoder(EncoderSettings.load(**given), threads=2),
    }
    for name, peak in peaks.items():
        most = allowed[name] / 1e6
        print(f"{name:<10}{peak:6.0f} MB of the table's {most:.0f}: {verdict(peak <= most)}")


if __name__ == "__main__":
    main()
