"""`mmstitch up`."""

import asyncio
import shutil
import signal
import sys
import tempfile
from typing import Any

import grpc
import typer
from grpc_health.v1 import health_pb2, health_pb2_grpc

from mmstitch.errors import SetupError
from mmstitch.model import Model
from mmstitch.serving import join_address, listen, require_free
from mmstitch.settings import UpSettings
from mmstitch.v1 import gateway_pb2
from mmstitch.wire.calls import open_channel
from mmstitch_cli.children import Child
from mmstitch_cli.extras import require_extra
from mmstitch_cli.options import as_environment, variable

_REDIS_FLAGS = "--bind 127.0.0.1 --maxmemory 2gb --maxmemory-policy allkeys-lru --appendonly no"
_LOOPBACK = "127.0.0.1"
_FLUSH_SECONDS = 10  # for the encoder's last writes, after its drain


def up(settings: UpSettings) -> None:
    """Run the three services as processes, until Ctrl-C."""
    require_extra("encoder")
    require_free(settings.host, settings.port, settings.port + 1)
    require_free(_LOOPBACK, settings.port + 2, settings.port + 3)
    model = Model.open(settings)
    # A branch could move between one child's start and the next.
    pinned = settings.model_copy(update={"revision": model.checkpoint.revision})
    with tempfile.TemporaryDirectory(prefix="mmstitch-") as folder:
        asyncio.run(_Stack(pinned, folder).run())


class _Stack:
    def __init__(self, settings: UpSettings, folder: str) -> None:
        self._settings = settings
        self._folder = folder
        self._children: list[Child] = []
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
                await child.stop(self._settings.drain_seconds + _FLUSH_SECONDS)

    def _interrupt(self) -> None:
        if self._interrupted.is_set():  # a second Ctrl-C does not wait
            for child in self._children:
                child.kill()
        self._interrupted.set()

    async def _start(self) -> str:
        """Returns what the cache is."""
        settings, port = self._settings, self._settings.port
        environment = as_environment(settings)
        if settings.redis_url:
            cache = "memory, then the Redis at --redis-url"
        elif program := shutil.which("redis-server") or shutil.which("valkey-server"):
            environment[variable("redis_url")] = url = await self._start_redis(program)
            cache = f"memory, then a Redis of its own at {url}, which ends with it"
        else:
            cache = "memory only: no --redis-url, and no redis-server is installed"

        async def serve(name: str, *flags: str) -> None:
            command = [sys.executable, "-P", "-m", "mmstitch_cli", "serve", name, *flags]
            self._children.append(await Child.start(name, command, environment))

        # Only the gateway has any business on another address.
        await serve("encoder", f"--host={_LOOPBACK}", f"--port={port + 3}")
        await serve("tokenizer", f"--host={_LOOPBACK}", f"--port={port + 2}")
        await serve(
            "gateway", f"--tokenizer={_LOOPBACK}:{port + 2}", f"--encoder={_LOOPBACK}:{port + 3}"
        )
        return cache

    async def _start_redis(self, program: str) -> str:
        with listen(_LOOPBACK, 0) as free:
            port = free.getsockname()[1]
        command = [program, "--port", str(port), "--dir", self._folder, *_REDIS_FLAGS.split()]
        # It logs to a file, because it greets every start with advice on kernel settings.
        quiet = ["--save", "", "--logfile", "redis.log"]
        self._children.append(await Child.start("Redis server", command + quiet))
        return f"redis://{_LOOPBACK}:{port}"

    async def _announce(self, cache: str) -> None:
        host, port = self._settings.host, self._settings.port
        reachable = {"0.0.0.0": _LOOPBACK, "::": "::1"}.get(host, host)
        service = gateway_pb2.DESCRIPTOR.services_by_name["GatewayService"].full_name
        async with open_channel(join_address(reachable, port + 1)) as channel:
            stub: Any = health_pb2_grpc.HealthStub(channel)
            request = health_pb2.HealthCheckRequest(service=service)
            try:
                async for health in stub.Watch(request, wait_for_ready=True):
                    if health.status == health.SERVING:
                        break
            except grpc.RpcError:
                return  # the gateway died, and `run` says so
        typer.echo(
            f"mmstitch is ready\n"
            f"  OpenAI  http://{join_address(reachable, port)}/v1\n"
            f"  gRPC    {join_address(reachable, port + 1)}\n"
            f"  cache   {cache}",
            err=True,
        )
