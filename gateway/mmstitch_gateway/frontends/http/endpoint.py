"""What every HTTP route that takes a prompt has in common.

It reads the body, parses it, loads its media, and watches for the client leaving. A route adds a
function that parses its requests, and a method that answers them.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from mmstitch.errors import MmstitchError, UnavailableError, unforeseen_error
from mmstitch.runtime.admission import Admission
from mmstitch.runtime.call import this_call
from mmstitch.runtime.priority import FairThreads
from mmstitch.runtime.tasks import race
from mmstitch_gateway.core.gateway import Gateway
from mmstitch_gateway.frontends.http.bodies import SplitBody, read_body
from mmstitch_gateway.frontends.http.downloads import Downloader
from mmstitch_gateway.frontends.http.exchange import Exchange
from mmstitch_gateway.frontends.http.media_fields import MediaFields
from mmstitch_gateway.frontends.http.media_urls import (
    LoadedMedia,
    MediaLoader,
    bytes_saved_by_decoding,
)
from mmstitch_gateway.frontends.http.served_model import ServedModel

_SMALL_BODY_BYTES = 2**13  # parsing this much costs about as little as handing it to a thread


@dataclass(frozen=True, kw_only=True)
class ParsedRequest:
    """An HTTP request in the core's terms. Each kind of route adds its own fields."""

    media: MediaFields = field(default_factory=MediaFields)


Parsed = TypeVar("Parsed", bound=ParsedRequest)
# Takes the body, and raises InvalidRequestError if that is wrong. It may run in a thread.
RequestParser = Callable[[bytes, ServedModel], Parsed]


@dataclass(frozen=True)
class EndpointContext:
    """What all the endpoints of one gateway share."""

    gateway: Gateway
    admission: Admission
    downloader: Downloader
    drain_expired: asyncio.Event  # set when a shutdown has waited long enough for open requests
    # For parsing bodies and decoding data URLs, either of which a caller can make slow.
    threads: FairThreads = field(default_factory=lambda: FairThreads(4, "parse"))


class Endpoint(ABC, Generic[Parsed]):
    """The ASGI endpoint of one route that takes JSON.

    It is plain ASGI so that it can watch for its client leaving at every stage. Starlette's own
    responses notice that only once they stream, which is after the encodes.
    """

    # Whether the API also sends images as plain base64, under the key "data".
    has_bare_base64: ClassVar[bool] = False

    def __init__(self, context: EndpointContext) -> None:
        self._context = context

    @abstractmethod
    async def _parser(self) -> RequestParser[Parsed]:
        """The function that parses the route's requests."""

    @abstractmethod
    async def _answer(self, request: Parsed, media: LoadedMedia, exchange: Exchange) -> None:
        """Call the core, and send the reply."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        max_bytes = self._context.gateway.settings.limits.max_request_bytes
        exchange = Exchange(scope, send)
        try:
            async with self._context.admission.receiving(this_call()) as arrival:
                body = await read_body(Request(scope, receive), max_bytes, arrival)
            handling = self._handle(body, exchange)
            del body
            await race(handling, _raise_on_disconnect(receive), self._raise_on_shutdown())
        except ClientDisconnect:
            this_call().outcome = "cancelled"
        except Exception as error:
            shown = error if isinstance(error, MmstitchError) else unforeseen_error()
            await exchange.fail_stream(shown)
            raise

    async def _handle(self, body: bytearray, exchange: Exchange) -> None:
        gateway = self._context.gateway
        threads = self._context.threads
        call = this_call()
        parse = await self._parser()
        if len(body) <= _SMALL_BODY_BYTES:
            request, fields = self._split_and_parse(body, parse)
        else:
            namespace = call.caller.namespace
            request, fields = await threads.run(namespace, self._split_and_parse, body, parse)
        media = await MediaLoader(fields, gateway, self._context.downloader, threads).load()
        # A stream may last minutes, and from here on needs only the files.
        call.request_bytes.shrink(bytes_saved_by_decoding(fields, media.files))
        del body, fields
        await self._answer(request, media, exchange)

    def _split_and_parse(
        self, body: bytearray, parse: RequestParser[Parsed]
    ) -> tuple[Parsed, MediaFields]:
        """The request, and its media with the data URLs back in place."""
        gateway = self._context.gateway
        model = ServedModel.of(gateway)
        split = SplitBody(body, gateway.max_prompt_bytes, bare_base64=self.has_bare_base64)
        request = parse(split.json(), model)
        # A string that starts with "data:" may also be a caller's text, which must stay as it is.
        texts = split.data_urls.keys() - set(request.media.urls)
        if texts:
            request = parse(split.json(texts), model)
        return request, request.media.with_data_urls(split)

    async def _raise_on_shutdown(self) -> None:
        await self._context.drain_expired.wait()
        raise UnavailableError("the gateway is shutting down")


async def _raise_on_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
