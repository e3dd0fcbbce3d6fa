"""What every HTTP route that generates has in common.

It reads the body, loads the images, calls the core and sends the reply. A route adds only its own
JSON: a function that parses its requests, and a `ReplyFormat`.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from mmstitch.errors import UnavailableError
from mmstitch.runtime.admission import Admission
from mmstitch.runtime.call import this_call
from mmstitch.runtime.priority import FairThreads
from mmstitch.types.prompt import Prompt
from mmstitch_gateway.backends.base import BackendCapabilities
from mmstitch_gateway.backends.events import GenerationStep
from mmstitch_gateway.backends.request import GenerationOptions
from mmstitch_gateway.core.gateway import Gateway, GenerationEvent, GenerationReport
from mmstitch_gateway.frontends.http.bodies import SplitBody, read_body
from mmstitch_gateway.frontends.http.downloads import Downloader
from mmstitch_gateway.frontends.http.image_urls import (
    ImageUrl,
    bytes_saved_by_decoding,
    load_images,
)
from mmstitch_gateway.json_object import JsonObject
from mmstitch_gateway.tasks import race

_SMALL_BODY_BYTES = 2**13  # parsing this much costs about as little as handing it to a thread
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class ReplyFormat(ABC):
    """The builder of one request's reply, in the JSON of its route."""

    @abstractmethod
    def whole(self, step: GenerationStep, report: GenerationReport) -> JsonObject:
        """The body of a reply that is not streamed."""

    @abstractmethod
    def server_sent_events(self, event: GenerationEvent) -> bytes:
        """What to send for one event of a stream, which may be nothing. The report comes last."""


@dataclass(frozen=True, kw_only=True)
class ParsedRequest:
    """An HTTP request in the core's terms."""

    prompt: Prompt
    image_urls: list[str]
    options: GenerationOptions
    reply: ReplyFormat


# Takes the body, the model's name, and what the backend can do. It may run in a thread.
RequestParser = Callable[[bytes, str, BackendCapabilities], ParsedRequest]


@dataclass(frozen=True)
class EndpointContext:
    """What all the endpoints of one gateway share."""

    gateway: Gateway
    admission: Admission
    downloader: Downloader
    drain_expired: asyncio.Event  # set when a shutdown has waited long enough for open requests
    # For parsing bodies and decoding data URLs, either of which a caller can make slow.
    threads: FairThreads = field(default_factory=lambda: FairThreads(4, "parse"))


class GenerationEndpoint:
    """The ASGI endpoint of one route that generates.

    It is plain ASGI so that it can watch for its client leaving at every stage. Starlette's own
    responses notice that only once they stream, which is after the encodes.
    """

    def __init__(self, context: EndpointContext, parse: RequestParser) -> None:
        self._context = context
        self._parse = parse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        max_bytes = self._context.gateway.settings.limits.max_request_bytes
        try:
            async with self._context.admission.receiving(this_call()) as arrival:
                body = await read_body(Request(scope, receive), max_bytes, arrival)
            answer = self._answer(body, scope, receive, send)
            del body
            await race(answer, _raise_on_disconnect(receive), self._raise_on_shutdown())
        except ClientDisconnect:
            this_call().outcome = "cancelled"

    async def _answer(self, body: bytearray, scope: Scope, receive: Receive, send: Send) -> None:
        gateway = self._context.gateway
        threads = self._context.threads
        call = this_call()
        if len(body) <= _SMALL_BODY_BYTES:
            request, urls = self._split_and_parse(body)
        else:
            request, urls = await threads.run(call.caller.namespace, self._split_and_parse, body)
        images = await load_images(urls, self._context.downloader, threads, gateway.settings.limits)
        # A stream may last minutes, and from here on needs only the files.
        call.request_bytes.shrink(bytes_saved_by_decoding(urls, images))
        del body, urls
        options = replace(request.options, data_parallel_rank=_data_parallel_rank(scope))
        async with aclosing(gateway.generate(request.prompt, images, options)) as events:
            if request.options.stream:
                await _send_stream(events, request.reply, send)
                return
            step, report = [event async for event in events]
        assert isinstance(step, GenerationStep)
        assert isinstance(report, GenerationReport)
        response = JSONResponse(request.reply.whole(step, report))
        await response(scope, receive, send)

    def _split_and_parse(self, body: bytearray) -> tuple[ParsedRequest, list[ImageUrl]]:
        """The request, and its images' URLs with the data URLs back in place."""
        gateway = self._context.gateway
        split = SplitBody(body, gateway.max_prompt_bytes)
        request = self._parse(split.json(), gateway.info.name, gateway.capabilities)
        # A string that starts with "data:" may also be a caller's text, which must stay as it is.
        texts = split.data_urls.keys() - set(request.image_urls)
        if texts:
            request = self._parse(split.json(texts), gateway.info.name, gateway.capabilities)
        return request, [split.data_urls.get(url, url) for url in request.image_urls]

    async def _raise_on_shutdown(self) -> None:
        await self._context.drain_expired.wait()
        raise UnavailableError("the gateway is shutting down")


def _data_parallel_rank(scope: Scope) -> int | None:
    """As in vLLM, a value that is no number is ignored."""
    try:
        return int(Headers(scope=scope).get("x-data-parallel-rank", ""))
    except ValueError:
        return None


async def _raise_on_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect


async def _send_stream(
    events: AsyncIterator[GenerationEvent], reply: ReplyFormat, send: Send
) -> None:
    has_started = False
    async for event in events:
        # Whatever can be refused is refused before the first event, and so has its own status.
        if not has_started:
            has_started = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        body = reply.server_sent_events(event)
        if body:
            await send({"type": "http.response.body", "body": body, "more_body": True})
    await send({"type": "http.response.body", "body": b""})
