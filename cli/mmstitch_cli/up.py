"""`mmstitch up`."""

import asyncio
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from typing import Any

import httpx
import typer

from mmstitch.errors import SetupError
from mmstitch.models.model import Model
from mmstitch.runtime.serving import check_can_serve, join_address, listen, require_free
from mmstitch.settings import UpSettings, variable
from mmstitch_cli.children import ChildProcess
from mmstitch_cli.extras import require_extra
from mmstitch_cli.options import as_environment

_REDIS_FLAGS = "--bind 127.0.0.1 --maxmemory 2gb --maxmemory-policy allkeys-lru --appendonly no"
_LOOPBACK = "127.0.0.1"
_FLUSH_SECONDS = 10  # for the encoder's last writes, after its drain


def up(settings: UpSettings) -> None:
    """Run the three services as processes, until Ctrl-C."""
    require_extra("encoder")
    check_can_serve(settings.server, settings.server.port + 1)
    require_free(_LOOPBACK, settings.server.port + 2, settings.server.port + 3)
    model = Model.open(settings.checkpoint)
    # A branch could move between one child's start and the next.
    checkpoint = settings.checkpoint.model_copy(update={"revision": model.checkpoint.revision})
    pinned = settings.model_copy(update={"checkpoint": checkpoint})
    with tempfile.TemporaryDirectory(prefix="mmstitch-") as folder:
        asyncio.run(_Stack(pinned, folder).run())


def _free_port(host: str) -> int:
    with listen(host, 0) as free:
        return int(free.getsockname()[1])


def _is_all_local(backend_urls: list[str]) -> bool:
    """Whether there are vLLM servers, and all can reach the encoder's loopback address."""
    hosts = {httpx.URL(url).host for url in backend_urls}
    return bool(hosts) and hosts <= {_LOOPBACK, "localhost", "::1"}


class _Stack:
    """The three services, and a Redis if none is given, as child processes."""

    def __init__(self, settings: UpSettings, folder: str) -> None:
        self._settings = settings
        self._folder = folder
        self._monitor_port = settings.server.monitor_port or _free_port(settings.server.host)
        self._children: list[ChildProcess] = []
        self._interrupted = asyncio.Event()

    async def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, self._interrupt)
        waits: list[asyncio.Task[Any]] = [asyncio.create_task(self._interrupted.wait())]
        try:
            cache = await self._start()
            waits.append(asyncio.create_task(self._announce(cache)))
            ends = [child.ended for child in self._children]
            await asyncio.wait([waits[0], *ends], return_when=asyncio.FIRST_COMPLETED)
            if not self._interrupted.is_set():
                raise SetupError(next(end.result() for end in ends if end.done()))
        finally:
            for task in waits:
                task.cancel()
            # The gateway first and Redis last, so that each can finish its work.
            for child in reversed(self._children):
                await child.stop(
                    self._settings.server.shutdown_delay_seconds
                    + self._settings.server.drain_seconds
                    + _FLUSH_SECONDS
                )

    def _interrupt(self) -> None:
        if self._interrupted.is_set():  # a second Ctrl-C does not wait
            for child in self._children:
                child.kill()
        self._interrupted.set()

    async def _start(self) -> str:
        """Start the children. Returns a description of the cache, for the user."""
        settings = self._settings
        port = settings.server.port
        environment = as_environment(settings)
        has_store = bool(settings.cache.store.store_url)
        if settings.cache.redis.redis_url:
            cache = "memory, then the Redis at --redis-url"
        elif program := shutil.which("redis-server") or shutil.which("valkey-server"):
            url = await self._start_redis(program)
            environment[variable("redis_url")] = url
            cache = f"memory, then a Redis of its own at {url}, which ends with it"
        elif has_store:
            cache = "memory"
        else:
            cache = "memory only: no --redis-url, and no redis-server is installed"
        if has_store:
            cache += ", then the store at --store-url"

        async def serve(name: str, **own: object) -> None:
            command = [sys.executable, "-P", "-m", "mmstitch_cli", "serve", name]
            variables = environment | {variable(field): str(value) for field, value in own.items()}
            self._children.append(await ChildProcess.start(name, command, variables))

        # Only the gateway has any business on another address, and so any need of TLS.
        internal = {"host": _LOOPBACK, "tls_cert": "", "tls_key": "", "tls_client_ca": ""}
        if _is_all_local(settings.llm.backend_url):
            internal["connector_port"] = str(_free_port(_LOOPBACK))
        for name, place in (("encoder", 2), ("tokenizer", 1)):
            monitor = settings.server.monitor_port + place if settings.server.monitor_port else ""
            await serve(name, port=port + 1 + place, monitor_port=monitor, **internal)
        peers = {"tokenizer": f"{_LOOPBACK}:{port + 2}", "encoder": f"{_LOOPBACK}:{port + 3}"}
        plain = {"peer_tls_ca": "", "peer_tls_cert": "", "peer_tls_key": ""}
        await serve("gateway", monitor_port=self._monitor_port, **peers, **plain)
        return cache

    async def _start_redis(self, program: str) -> str:
        port = _free_port(_LOOPBACK)
        command = [program, "--port", str(port), "--dir", self._folder, *_REDIS_FLAGS.split()]
        # It logs to a file, because it greets every start with advice on kernel settings.
        quiet = ["--save", "", "--logfile", "redis.log"]
        self._children.append(await ChildProcess.start("Redis server", command + quiet))
        return f"redis://{_LOOPBACK}:{port}"

    async def _announce(self, cache: str) -> None:
        """Print the addresses once the gateway is ready."""
        host = self._settings.server.host
        port = self._settings.server.port
        reachable = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(host, host)
        url = f"http://{join_address(reachable, self._monitor_port)}/readyz"
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:  # it is plain HTTP
            while True:
                with suppress(httpx.TransportError):
                    if (await client.get(url)).is_success:
                        break
                await asyncio.sleep(0.1)
        scheme = "https" if self._settings.server.tls_cert else "http"
        typer.echo(
            f"mmstitch is ready\n"
            f"  OpenAI  {scheme}://{join_address(reachable, port)}/v1\n"
            f"  gRPC    {join_address(reachable, port + 1)}\n"
            f"  cache   {cache}",
            err=True,
        )
