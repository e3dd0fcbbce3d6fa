"""Sends one request's reply: a JSON object, or a stream of server-sent events."""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace

from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.types import Scope, Send

from mmstitch.errors import MmstitchError
from mmstitch_gateway.backends.request import GenerationOptions
from mmstitch_gateway.json_object import JsonObject, without_none

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


def server_sent_event(body: JsonObject) -> bytes:
    """It is ASCII, because some clients also end a line at U+2028, which a model may write."""
    return b"data: %b\n\n" % to_json(body, ensure_ascii=True)


def named_events(bodies: Iterable[JsonObject]) -> bytes:
    """Events that are each named for their `type`, as in the Messages and Responses APIs."""
    return b"".join(
        b"event: %b\n%b" % (body["type"].encode(), server_sent_event(body)) for body in bodies
    )


class Exchange:
    """One HTTP request's headers, and the way to its client."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._headers = Headers(scope=scope)
        self._send = send
        self._error_events: Callable[[MmstitchError], bytes] | None = None
        self.is_streaming = False

    def with_routing_headers(self, options: GenerationOptions) -> GenerationOptions:
        """The options, with what a router in front of vLLM may say in headers."""
        fields = options.passthrough
        if fields is not None:
            # As in vLLM, the body's session wins, and the header's priority does.
            session = without_none({"session_id": self._headers.get("x-session-id")})
            priority = without_none({"priority": self._number("x-vllm-priority")})
            fields = {**session, **fields, **priority}
        rank = self._number("x-data-parallel-rank")
        return replace(options, passthrough=fields, data_parallel_rank=rank)

    def _number(self, header: str) -> int | None:
        """As in vLLM, a value that is no number is ignored."""
        try:
            return int(self._headers.get(header, ""))
        except ValueError:
            return None

    async def send_json(self, reply: JsonObject) -> None:
        body = to_json(reply, inf_nan_mode="null")
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    async def start_stream(self, error_events: Callable[[MmstitchError], bytes]) -> None:
        """Send the status. `error_events` writes a later failure as the stream's end."""
        self.is_streaming = True
        self._error_events = error_events
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})

    def send_events(self, events: bytes) -> Awaitable[None]:
        """It runs for every token, so it adds no coroutine of its own."""
        return self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def end_stream(self, events: bytes = b"") -> None:
        self.is_streaming = False
        await self._send({"type": "http.response.body", "body": events})

    async def fail_stream(self, error: MmstitchError) -> None:
        """End an open stream with an error. Without one, the middleware sends its status."""
        if self.is_streaming and self._error_events:
            await self.end_stream(self._error_events(error))
