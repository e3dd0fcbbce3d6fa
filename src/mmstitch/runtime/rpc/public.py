"""Bounds the health and reflection calls, which need no key and count against no load limit."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from mmstitch.runtime.rpc.interceptor import Context

_MAX_REQUEST_BYTES = 4096
_CONCURRENT_READS = 2  # for each method
_READ_SECONDS = 5


class PublicInterceptor(grpc.aio.ServerInterceptor):
    """Limits the size and number of health and reflection requests that are being received.

    gRPC has one message limit for a whole server, so any of them could be as large as a request
    full of images. Only a few are therefore read at a time.
    """

    def __init__(self) -> None:
        self._read_slots: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CONCURRENT_READS)
        )
        self._streams: set[asyncio.Task[None]] = set()

    def end_streams(self) -> None:
        """Cancel the open calls. A health watch never ends, and would hold up the drain."""
        for stream in self._streams:
            stream.cancel()

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if not (handler and details.method.startswith("/grpc.")):
            return handler

        async def requests(context: Context) -> AsyncIterator[Any]:
            while (data := await self._read(details.method, context)) is not None:
                yield handler.request_deserializer(data)

        async def answer(context: Context) -> None:
            if handler.stream_stream:
                async for response in handler.stream_stream(requests(context), context):
                    await context.write(response)
                return
            request = await anext(requests(context), None)
            if request is None:
                return
            serve = handler.unary_unary or handler.unary_stream
            response = await serve(request, context)  # a watch writes its own, and returns None
            if response:
                await context.write(response)

        async def handle(_: object, context: Context) -> None:
            stream = asyncio.create_task(answer(context))
            self._streams.add(stream)
            try:
                await asyncio.wait([stream])
            finally:
                self._streams.remove(stream)
                stream.cancel()
            if not stream.cancelled():
                stream.result()

        make_handler: Any = grpc.stream_stream_rpc_method_handler
        return make_handler(handle, response_serializer=handler.response_serializer)

    async def _read(self, method: str, context: Context) -> bytes | None:
        """The next request's bytes. None once the caller has finished, or has gone quiet."""
        data = None
        with suppress(TimeoutError):
            async with self._read_slots[method], asyncio.timeout(_READ_SECONDS):
                data = await context.read()
        if not isinstance(data, bytes):
            return None
        if len(data) > _MAX_REQUEST_BYTES:
            del data  # the exception's traceback would keep it in memory
            cause = f"a health or reflection request has at most {_MAX_REQUEST_BYTES} bytes"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, cause)
        return data
