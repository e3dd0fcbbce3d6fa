"""The HTTP client of one vLLM server."""

import json
import socket
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

import httpx
from pydantic import SecretStr

from mmstitch.errors import IncompatibleError
from mmstitch.runtime.telemetry.tracing import trace_headers
from mmstitch_gateway.backends.vllm import failures
from mmstitch_gateway.backends.vllm.bodies import GenerateBody
from mmstitch_gateway.backends.vllm.failures import UnreachableError
from mmstitch_gateway.json_object import JsonObject

MODELS = "/v1/models"
RENDER = "/v1/chat/completions/render"
GENERATE = "/inference/v1/generate"
DERENDER = "/v1/chat/completions/derender"

# An answer may take any time, so it is TCP that notices a server that has vanished.
_TIMEOUT = httpx.Timeout(None, connect=5, write=60)
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
# vLLM closes a connection that has been idle for five seconds. We must close it first.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=2)


def _socket_options() -> list[tuple[int, int, int]]:
    options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):  # not every system has all three
            options.append((socket.IPPROTO_TCP, getattr(socket, name), value))
    return options


class VllmConnection:
    """The connections to one vLLM server. Every failure is raised as one of our errors."""

    def __init__(self, url: httpx.URL, address: str, api_key: SecretStr | None) -> None:
        """`address` is one of those that the URL's host stands for."""
        self.name = f"the vLLM server at {address}"
        self._base = f"{url.scheme}://{address}{url.path.rstrip('/')}"
        self._headers = {"Host": url.netloc.decode(), "Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key.get_secret_value()}"
        self._extensions = {"timeout": _TIMEOUT.as_dict(), "sni_hostname": url.raw_host.decode()}
        # A bare transport takes no proxy from the environment, where one may be set for the hub.
        self._transport = httpx.AsyncHTTPTransport(limits=_LIMITS, socket_options=_socket_options())

    async def close(self) -> None:
        await self._transport.aclose()

    async def call(self, route: str, body: JsonObject | None = None) -> JsonObject:
        """POST `body`, or GET if there is none, and return the reply."""
        content = None if body is None else GenerateBody(json.dumps(body).encode())
        response = await self._send(route, content)
        async with aclosing(response):
            with self._translating_errors():
                return self._parse(await response.aread())

    async def generate(self, body: GenerateBody, stream: bool) -> AsyncGenerator[JsonObject]:
        """One output, or a stream's events. Closing it early makes vLLM drop the request."""
        response = await self._send(GENERATE, body)
        async with aclosing(response):
            with self._translating_errors():
                if not stream:
                    yield self._parse(await response.aread())
                    return
                # Split by hand: httpx's lines also end at U+2028, and at other characters that a
                # model may write.
                unfinished_line = b""
                is_done = False
                async for chunk in response.aiter_bytes():
                    *lines, unfinished_line = (unfinished_line + chunk).split(b"\n")
                    for line in lines:
                        if not line.startswith(b"data:"):
                            continue
                        data = line.removeprefix(b"data:").strip()
                        is_done = data == b"[DONE]"
                        if not is_done:
                            yield self._parse(data)
        if not is_done:
            raise UnreachableError(f"{self.name} broke off its answer")

    async def _send(self, route: str, body: GenerateBody | None) -> httpx.Response:
        """The response, with its body unread. Raises unless its status is 200."""
        method = "GET" if body is None else "POST"
        length = {} if body is None else {"Content-Length": str(len(body))}
        headers = self._headers | length | trace_headers()
        request = httpx.Request(
            method, self._base + route, content=body, headers=headers, extensions=self._extensions
        )
        with self._translating_errors():
            response = await self._transport.handle_async_request(request)
            if response.status_code == httpx.codes.OK:
                return response
            async with aclosing(response):
                content = await response.aread()
        raise failures.from_response(response.status_code, content, self.name)

    def _parse(self, data: bytes) -> JsonObject:
        try:
            body: Any = json.loads(data)
            error = body.get("error")
        except (ValueError, AttributeError):
            raise IncompatibleError(f"{self.name} does not answer as vLLM does") from None
        if error:  # once a stream has begun, its status is 200 whatever happens
            code = error.get("code")
            status = code if isinstance(code, int) else 500
            raise failures.from_error(error, status, self.name)
        return dict(body)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
            raise UnreachableError(f"cannot reach {self.name}: {cause}") from None
