"""What every HTTP route that takes a prompt has in common.

It reads the body, parses it, loads its images, and watches for the client leaving. A route adds a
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
from mmstitch.types.prompt import ImagePart
from mmstitch_gateway.core.gateway import Gateway
from mmstitch_gateway.core.request_files import RequestFile
from mmstitch_gateway.frontends.http.bodies import SplitBody, read_body
from mmstitch_gateway.frontends.http.downloads import Downloader
from mmstitch_gateway.frontends.http.exchange import Exchange
from mmstitch_gateway.frontends.http.image_urls import (
    ImageUrl,
    bytes_saved_by_decoding,
    load_images,
)
from mmstitch_gateway.frontends.http.served_model import ServedModel
from mmstitch_gateway.json_object import JsonObject
from mmstitch_gateway.tasks import race

_SMALL_BODY_BYTES = 2**13  # parsing this much costs about as little as handing it to a thread


@dataclass(frozen=True)
class ImageFields:
    """What a request's body says of its images. The lists have an entry for each image part."""

    urls: list[str] = field(default_factory=list)  # empty for one that has only its uuid
    uuids: list[str | None] = field(default_factory=list)
    options: JsonObject | None = None  # `mm_processor_kwargs`

    def add(self, url: str, uuid: str | None) -> ImagePart:
        self.urls.append(url)
        self.uuids.append(uuid)
        return ImagePart(len(self.urls) - 1)


@dataclass(frozen=True, kw_only=True)
class ParsedRequest:
    """An HTTP request in the core's terms. Each kind of route adds its own fields."""

    images: ImageFields = field(default_factory=ImageFields)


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
    async def _answer(self, request: Parsed, images: list[RequestFile], exchange: Exchange) -> None:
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
        limits = self._context.gateway.settings.limits
        downloader = self._context.downloader
        threads = self._context.threads
        call = this_call()
        parse = await self._parser()
        if len(body) <= _SMALL_BODY_BYTES:
            request, urls = self._split_and_parse(body, parse)
        else:
            namespace = call.caller.namespace
            request, urls = await threads.run(namespace, self._split_and_parse, body, parse)
        images = await load_images(urls, downloader, threads, limits, request.images.uuids)
        # A stream may last minutes, and from here on needs only the files.
        call.request_bytes.shrink(bytes_saved_by_decoding(urls, images))
        del body, urls
        await self._answer(request, images, exchange)

    def _split_and_parse(
        self, body: bytearray, parse: RequestParser[Parsed]
    ) -> tuple[Parsed, list[ImageUrl]]:
        """The request, and its images' URLs with the data URLs back in place."""
        gateway = self._context.gateway
        model = ServedModel.of(gateway)
        split = SplitBody(body, gateway.max_prompt_bytes, bare_base64=self.has_bare_base64)
        request = parse(split.json(), model)
        # A string that starts with "data:" may also be a caller's text, which must stay as it is.
        texts = split.data_urls.keys() - set(request.images.urls)
        if texts:
            request = parse(split.json(texts), model)
        return request, [split.data_urls.get(url, url) for url in request.images.urls]

    async def _raise_on_shutdown(self) -> None:
        await self._context.drain_expired.wait()
        raise UnavailableError("the gateway is shutting down")


async def _raise_on_disconnect(receive: Receive) -> None:
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
