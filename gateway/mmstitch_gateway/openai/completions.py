"""POST /v1/chat/completions."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from mmstitch.errors import UnavailableError
from mmstitch.runtime.admission import Admission
from mmstitch.runtime.call import this_call
from mmstitch_gateway.backends.base import Body
from mmstitch_gateway.gateway import Gateway, Outcome
from mmstitch_gateway.openai.bodies import check_prompt_size, read_body
from mmstitch_gateway.openai.downloads import Downloader
from mmstitch_gateway.openai.image_urls import load_images
from mmstitch_gateway.openai.replies import Reply
from mmstitch_gateway.openai.requests import Completion, parse_completion
from mmstitch_gateway.tasks import until_first

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


class Completions:
    """An ASGI endpoint, so that it can watch for its client leaving at every stage.

    The framework's own responses notice that only once they stream, after the encodes.
    """

    def __init__(
        self, gateway: Gateway, admission: Admission, downloader: Downloader, cutoff: asyncio.Event
    ) -> None:
        """`cutoff` is set when a shutdown has waited long enough for the requests in flight."""
        self._gateway, self._admission = gateway, admission
        self._downloader, self._cutoff = downloader, cutoff

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with self._admission.receiving():
                limit = self._gateway.settings.limits.max_request_bytes
                body = await read_body(Request(scope, receive), limit)
            answer = self._answer(body, scope, receive, _Output(send))
            await until_first(answer, _departure(receive), self._shutdown())
        except ClientDisconnect:
            this_call().outcome = "cancelled"

    async def _shutdown(self) -> None:
        await self._cutoff.wait()
        raise UnavailableError("the gateway is shutting down")

    async def _answer(self, body: bytes, scope: Scope, receive: Receive, out: "_Output") -> None:
        gateway = self._gateway
        request = await asyncio.to_thread(self._parse, body)
        images = await load_images(request.image_urls, self._downloader, gateway.settings.limits)
        reply = Reply(gateway.info.name, request.include_usage)
        async with aclosing(gateway.chat(request.chat, images, request.options)) as events:
            if request.options.stream:
                await _stream(events, reply, out)
            else:
                part, outcome = [event async for event in events]
                assert isinstance(part, dict)
                assert isinstance(outcome, Outcome)
                await JSONResponse(reply.whole(part, outcome))(scope, receive, out.send)

    def _parse(self, body: bytes) -> Completion:
        check_prompt_size(body, self._gateway.most_prompt_bytes)
        return parse_completion(body, self._gateway.takes_all_fields)


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    raise ClientDisconnect


async def _stream(events: AsyncIterator[Body | Outcome], reply: Reply, out: "_Output") -> None:
    # Whatever can be refused is refused before the first event, and so still has its own status.
    async for event in events:
        await out.write(*reply.chunks(event))
    await out.end()


class _Output:
    """Server-sent events. The response starts with the first of them."""

    def __init__(self, send: Send) -> None:
        self.send = send
        self._is_streaming = False

    async def write(self, *bodies: Body) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await self.send(
                {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            )
        data = "".join(f"data: {json.dumps(body)}\n\n" for body in bodies).encode()
        await self.send({"type": "http.response.body", "body": data, "more_body": True})

    async def end(self) -> None:
        await self.send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
