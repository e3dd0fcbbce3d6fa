"""The vLLM servers: who they are, and in which order a conversation tries them."""

import asyncio
from functools import partial

import httpx

from mmstitch.errors import MmstitchError, UnavailableError
from mmstitch.runtime.serving import join_address
from mmstitch.settings import BackendSettings
from mmstitch_gateway.backends.vllm.connection import Connection
from mmstitch_gateway.backends.vllm.server import Server
from mmstitch_gateway.metrics import PEERS
from mmstitch_gateway.peers.addresses import Addresses
from mmstitch_gateway.peers.ranking import rank


class Pool:
    def __init__(self, model: str, transport: str, settings: BackendSettings) -> None:
        self._urls = {url: _target(url) for url in map(httpx.URL, settings.backend_url)}
        self._addresses = Addresses(self._urls.values())
        self._api_key = settings.backend_api_key
        self._new_server = partial(Server, model=model, transport=transport)
        self._servers: dict[str, Server] = {}
        self._leaving: list[Server] = []

    @property
    def serving(self) -> list[Server]:
        return [server for server in self._servers.values() if not server.problem]

    async def close(self) -> None:
        await asyncio.gather(*(s.close() for s in [*self._servers.values(), *self._leaving]))

    async def check(self, timeout: float) -> None:
        """Look the servers up anew. Raises unless one of them can serve."""
        await self._refresh()
        await asyncio.gather(*(server.check(timeout) for server in self._servers.values()))
        PEERS.labels("backend").set(len(self.serving))
        if not self.serving:
            raise self._most_telling()

    def ranked(self, conversation: str, name: str | None) -> list[Server]:
        """Those that can serve. A server that lacks the adapter `name` comes last."""
        servers = [self._servers[key] for key in rank(conversation, self._servers)]
        if serving := [server for server in servers if not server.problem]:
            return sorted(serving, key=lambda server: name not in server.catalogue.names)
        raise self._most_telling()

    def _most_telling(self) -> MmstitchError:
        problems = [server.problem for server in self._servers.values() if server.problem]
        if not problems:
            return UnavailableError(f"no address for {', '.join(map(str, self._urls))}")
        problem = min(problems, key=lambda error: isinstance(error, UnavailableError))
        return type(problem)(*problem.args)  # raising the stored one would pile up tracebacks

    async def _refresh(self) -> None:
        await self._addresses.refresh()
        current = {
            address + url.path: (url, address)
            for url, target in self._urls.items()
            for address in self._addresses.by_target[target]
        }
        for key in current.keys() - self._servers.keys():
            self._servers[key] = self._new_server(Connection(*current[key], self._api_key))
        # A server leaves the name before it stops, and may still be answering.
        self._leaving += map(self._servers.pop, self._servers.keys() - current.keys())
        for server in [server for server in self._leaving if not server.calls]:
            self._leaving.remove(server)
            await server.close()


def _target(url: httpx.URL) -> str:
    return join_address(url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80))
