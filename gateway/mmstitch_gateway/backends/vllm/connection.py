"""The HTTP client of one vLLM server.

It is aiohttp's. httpx's pool looks at every open connection for each request, which at a thousand
streams takes most of the gateway's time.
"""

import asyncio
import errno
import json
import socket
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress

import aiohttp
import httpx
import pydantic_core
from pydantic import SecretStr

from mmstitch.errors import IncompatibleError, MmstitchError, OverloadedError
from mmstitch.runtime.telemetry.tracing import trace_headers
from mmstitch_gateway.backends.vllm import failures
from mmstitch_gateway.backends.vllm.bodies import GenerateBody
from mmstitch_gateway.backends.vllm.failures import BrokenConnectionError, UnreachableError
from mmstitch_gateway.json_object import JsonObject
from mmstitch_gateway.replicas.watchdog import Watchdog

MODELS = "/v1/models"
VERSION = "/version"
RENDER = "/v1/chat/completions/render"
RENDER_COMPLETION = "/v1/completions/render"
GENERATE = "/inference/v1/generate"
DERENDER = "/v1/chat/completions/derender"

# The watchdog notices a server that has vanished, and TCP a single connection that has.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
_IDLE_SECONDS = 2  # vLLM closes a connection that has been idle for five. We must close it first.
_READ_AHEAD_BYTES = 2**14  # of a stream whose client is slower than vLLM
_EVENTS_PER_TURN = 8  # a stream that has fallen behind then lets the others run
# This process is short of something, and the server is not at fault.
_OWN_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def _keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    family, kind, protocol, *_ = address
    sock = socket.socket(family, kind, protocol)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):  # not every system has all three
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


class VllmConnection:
    """The connections to one vLLM server. Every failure is raised as one of our errors."""

    def __init__(self, url: httpx.URL, address: str, api_key: SecretStr | None) -> None:
        """`address` is one of those that the URL's host stands for."""
        self.name = f"the vLLM server at {address}"
        self.watchdog = Watchdog(self.name)
        self._base = f"{url.scheme}://{address}{url.path.rstrip('/')}"
        headers = {
            "Host": url.netloc.decode(),
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",  # a proxy that compresses a stream holds its tokens back
        }
        if api_key:
            headers["Authorization"] = f"Bearer {api_key.get_secret_value()}"
        self._has_connected = False
        is_tls = url.scheme == "https"
        self._tls_name = url.raw_host.decode() if is_tls else None
        connector = aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=_IDLE_SECONDS,
            ssl=httpx.create_ssl_context() if is_tls else True,
            socket_factory=_keepalive_socket,
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            headers=headers,
            timeout=aiohttp.ClientTimeout(),  # none: an answer may take any time
            cookie_jar=aiohttp.DummyCookieJar(),
            read_bufsize=_READ_AHEAD_BYTES,
        )

    async def close(self) -> None:
        await self._session.close()

    async def list_models(self) -> JsonObject:
        """The health check, which goes to a hung server too."""
        with self._translating_errors():
            return await self._read(await self._request(MODELS, None))

    async def version(self) -> str | None:
        """None if it does not tell, as behind a proxy that passes only some routes."""
        with suppress(MmstitchError), self._translating_errors():
            async with self.watchdog.guard():
                version = (await self._read(await self._request(VERSION, None))).get("version")
            return version if isinstance(version, str) else None
        return None

    async def call(self, route: str, body: JsonObject | bytes) -> JsonObject:
        """POST a JSON object, and return the reply. Of a list of one object, that object."""
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        with self._translating_errors():
            async with self.watchdog.guard():
                return await self._read(await self._request(route, content))

    async def generate(
        self, body: GenerateBody, stream: bool, data_parallel_rank: int | None
    ) -> AsyncGenerator[JsonObject]:
        """One output, or a stream's events. Closing it early makes vLLM drop the request."""
        headers = {}
        if data_parallel_rank is not None:
            headers["X-data-parallel-rank"] = str(data_parallel_rank)
        if stream:
            # We may read its end seconds after vLLM wrote it. vLLM is then about to close the
            # connection as idle, and the next request on it would fail.
            headers["Connection"] = "close"
        with self._translating_errors():
            async with self.watchdog.guard():
                response = await self._request(GENERATE, body, headers)
                output = None if stream else await self._read(response)
            if output is not None:
                yield output
                return
            with closing(response), self.watchdog.watching(response.content.set_exception):
                unfinished_line = b""
                is_done = False
                while chunk := await response.content.readany():
                    self.watchdog.note_sign_of_life()
                    *lines, unfinished_line = (unfinished_line + chunk).split(b"\n")
                    events = [line[5:].strip() for line in lines if line.startswith(b"data:")]
                    for number, data in enumerate(events, start=1):
                        is_done = data == b"[DONE]"
                        if not is_done:
                            yield self._parse(data)
                        if number % _EVENTS_PER_TURN == 0:
                            await asyncio.sleep(0)
        if not is_done:
            raise BrokenConnectionError(f"{self.name} broke off its answer")

    async def _read(self, response: aiohttp.ClientResponse) -> JsonObject:
        return self._parse(await response.read())  # which also releases the connection

    async def _request(
        self, route: str, body: GenerateBody | bytes | None, extra_headers: Mapping[str, str] = {}
    ) -> aiohttp.ClientResponse:
        """The response, with its body unread. Raises unless its status is 200."""
        headers = {} if route == DERENDER else trace_headers()  # not a span for every token
        headers.update(extra_headers)
        if isinstance(body, GenerateBody):
            headers["Content-Length"] = str(len(body))
        response = await self._session.request(
            "GET" if body is None else "POST",
            self._base + route,
            data=body,
            headers=headers,
            allow_redirects=False,
            server_hostname=self._tls_name,
        )
        self._has_connected = True
        if response.status == httpx.codes.OK:
            return response
        raise failures.from_response(response.status, await response.read(), self.name)

    def _parse(self, data: bytes) -> JsonObject:
        try:
            parsed = pydantic_core.from_json(data)
            body: JsonObject = parsed[0] if isinstance(parsed, list) else parsed
            error = body.get("error")
        except (ValueError, AttributeError, IndexError):
            raise IncompatibleError(f"{self.name} does not answer as vLLM does") from None
        if error:  # once a stream has begun, its status is 200 whatever happens
            code = error.get("code")
            status = code if isinstance(code, int) else 500
            raise failures.from_error(error, status, self.name)
        return body

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except aiohttp.ClientConnectorError as error:
            cause = error.os_error
            # For an address that has never been reached, this means that there is no route.
            is_out_of_ports = cause.errno == errno.EADDRNOTAVAIL and self._has_connected
            if cause.errno in _OWN_ERRNOS or is_out_of_ports:
                raise OverloadedError(
                    f"busy: the gateway cannot open a connection: {cause.strerror}"
                ) from None
            raise UnreachableError(f"cannot reach {self.name}: {cause}") from None
        except aiohttp.ClientError as error:
            raise BrokenConnectionError(
                f"the connection to {self.name} broke: {type(error).__name__}"
            ) from None
