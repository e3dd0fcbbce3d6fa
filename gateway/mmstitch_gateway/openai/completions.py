"""POST /v1/chat/completions."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from mmstitch.errors import MmstitchError
from mmstitch.results import Answer, Summary, TextDelta
from mmstitch_gateway.gateway import Gateway
from mmstitch_gateway.openai.downloads import Downloader
from mmstitch_gateway.openai.errors import BodyTooLargeError, error_body
from mmstitch_gateway.openai.image_urls import load_images
from mmstitch_gateway.openai.replies import Reply
from mmstitch_gateway.openai.requests import parse_completion
from mmstitch_gateway.tasks import until_first

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class Completions:
    """An ASGI endpoint, so that it can watch for its client leaving at every stage.

    The framework's own responses notice that only once they stream, after the encodes.
    """

    def __init__(self, gateway: Gateway, downloader: Downloader) -> None:
        self._gateway, self._downloader = gateway, downloader

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            body = await self._read_body(Request(scope, receive))
            await until_first(self._answer(body, scope, receive, send), _departure(receive))

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        gateway = self._gateway
        request = await asyncio.to_thread(parse_completion, body)
        images = await load_images(request.image_urls, self._downloader, gateway.settings)
        reply = Reply(gateway.info.name, request.include_usage)
        async with aclosing(gateway.generate(request.chat, images, request.sampling)) as events:
            if request.stream:
                await _stream(events, reply, send)
            else:
                answer = Answer.join([event async for event in events])
                await JSONResponse(reply.whole(answer))(scope, receive, send)

    async def _read_body(self, request: Request) -> bytes:
        limit = self._gateway.settings.max_request_bytes
        too_large = f"the request is over the limit of {limit} bytes (--max-request-bytes)"
        if int(request.headers.get("content-length", 0)) > limit:
            raise BodyTooLargeError(too_large)
        chunks, length = [], 0
        async for chunk in request.stream():
            chunks.append(chunk)
            length += len(chunk)
            if length > limit:
                raise BodyTooLargeError(too_large)
        return b"".join(chunks)


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _stream(events: AsyncIterator[TextDelta | Summary], reply: Reply, send: Send) -> None:
    async def write(*data: str, more: bool = True) -> None:
        body = "".join(f"data: {item}\n\n" for item in data).encode()
        await send({"type": "http.response.body", "body": body, "more_body": more})

    # Whatever can be refused is refused before the first event, and so still has its own status.
    first = await anext(events)
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await write(*map(json.dumps, [reply.opening(), *reply.chunks(first)]))
    try:
        async for event in events:
            await write(*map(json.dumps, reply.chunks(event)))
    except MmstitchError as error:
        await write(json.dumps(error_body(error)))
    except Exception:
        logger.exception("a stream failed")
        await write(json.dumps(error_body(MmstitchError("internal error; see the log"))))
    await write("[DONE]", more=False)
