"""Real services, with a tiny tower and wide rows, in front of a vLLM that does no work."""

import asyncio
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import psutil
from starlette.requests import Request
from starlette.responses import Response

from bench.options import Options
from tests.support import checkpoints
from tests.support.processes import Process
from tests.support.stand_in import StandIn

WIDTH = 2048
_PARSED_BYTES = 2**16


class Sink(StandIn):
    """A stand-in for vLLM that reads a large request, and drops it unparsed."""

    received = 0

    async def _generate(self, request: Request) -> Response:
        self.received = int(request.headers["content-length"])
        self.generated, self.rendered, self.headers = [], [], []
        if self.received > _PARSED_BYTES:
            async for _ in request.stream():
                pass
            request._json = {"output_mode": "text", "token_ids": [], "stream": False}
        return await super()._generate(request)


@contextmanager
def wide_model() -> Iterator[Path]:
    def lengthen(config: dict) -> None:
        config["text_config"]["max_position_embeddings"] = 2**20

    with tempfile.TemporaryDirectory() as scratch:
        short = checkpoints.qwen(Path(scratch, "short"), "qwen2_vl", WIDTH)
        yield checkpoints.altered(short, Path(scratch, "long"), config=lengthen)


@contextmanager
def stack(
    options: Options, model: Path, rows: int, transport: str, *flags: object
) -> Iterator[Process]:
    """`mmstitch up`, where an image has up to `rows`. It gains `url`, `sink` and `services`."""
    sink = Sink(model, connector=True, context=2**20)
    loop = asyncio.new_event_loop()
    held = AsyncExitStack()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    asyncio.run_coroutine_threadsafe(held.enter_async_context(sink.running()), loop).result()
    flags += ("--backend", "vllm", "--backend-url", sink.url, "--backend-transport", transport)
    try:
        with options.up(*flags, "--image-options", f"max_pixels={64 * rows}", model=model) as up:
            up.url, up.sink = up.base_url.removesuffix("/v1"), sink
            up.services = {c.cmdline()[-1]: c for c in psutil.Process(up.pid).children()}
            yield up
    finally:
        asyncio.run_coroutine_threadsafe(held.aclose(), loop).result()
        loop.call_soon_threadsafe(loop.stop)


def cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])
