"""Real vLLM servers with the fast model, and mmstitch in front of them."""

import os
import secrets
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import fast_model
from bench.inputs import CHAT, QUESTION, chat_body, post
from mmstitch import Client
from tests.support import needs
from tests.support.processes import RedisServer, up, wait_until
from tests.support.vllm import install_connector, user, with_connector

# On two cores, a second thread in any one process only competes with the others.
_ONE_THREAD = {"OMP_NUM_THREADS": 1, "CUDA_VISIBLE_DEVICES": ""}


@dataclass(frozen=True)
class FastFleet:
    """vLLM servers and a gateway before them. Stock vLLM is the same servers' own chat route."""

    vllm_urls: list[str]
    gateway_url: str
    client: Client

    def ask_gateway(self, body: bytes, source: str | None = None) -> Any:
        """Stops the run if the images and videos do not come from `source`."""
        reply = post(self.gateway_url + CHAT, body)
        reports = reply["mmstitch"]["images"] + reply["mmstitch"].get("videos", [])
        sources = {report["cache"] for report in reports}
        if source and sources != {source}:
            raise SystemExit(f"meant to measure a {source}, but got {sources}")
        return reply

    def ask_stock(self, body: bytes, server: int = 0) -> Any:
        return post(self.vllm_urls[server] + CHAT, body)


def question_about(images: Sequence[bytes]) -> bytes:
    """A request for one token. Its own system prompt keeps the prefix cache out of it."""
    system = {"role": "system", "content": secrets.token_hex(16)}
    return chat_body([system, user(*images, QUESTION)])


def can_start_vllm(part: str) -> bool:
    program, *_ = shlex.split(os.environ.get("VLLM_COMMAND") or "vllm")
    if shutil.which(program):
        return True
    print(f"{part}: not measured, because there is no {program}; see docs/performance.md")
    return False


@contextmanager
def fast_fleet(
    servers: int, redis_bytes: int, build_model: Callable[[Path], Path] = fast_model.build
) -> Iterator[FastFleet]:
    """Every setting of mmstitch is at its default."""
    bounded = ("--maxmemory", redis_bytes, "--maxmemory-policy", "allkeys-lru")
    with ExitStack() as held:
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory()))
        (scratch / "model").mkdir()
        model = build_model(scratch / "model")
        plugin = install_connector(scratch / "plugin")
        redis_program = needs.program("redis-server", "valkey-server")
        redis = held.enter_context(RedisServer(redis_program, *bounded))
        vllms = [
            held.enter_context(
                with_connector(model, plugin, redis, pillow=False, variables=_ONE_THREAD)
            )
            for _ in range(servers)
        ]
        urls = [server.url for server in vllms]
        flags = ("--redis-url", redis.url, "--backend", "vllm", "--backend-url", ",".join(urls))
        stack = held.enter_context(up(model, *flags, **_ONE_THREAD))
        wait_until(lambda: stack.output.count("by connector") == servers, "the connectors")
        client = held.enter_context(Client(stack.gateway))
        yield FastFleet(urls, stack.base_url.removesuffix("/v1"), client)
        if "repeating a request inline" in stack.output:
            raise SystemExit("a request did not go by connector")
