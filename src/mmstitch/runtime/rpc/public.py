"""Bounds the health and reflection calls, which need no key and count against no load limit."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from mmstitch.runtime.rpc.interceptor import Context

_MOST_BYTES = 4096
_READERS = 2  # for each method
_READ_SECONDS = 5


class PublicGuard(grpc.aio.ServerInterceptor):
    """gRPC has one message limit for a whole server, so only a few are received at a time."""

    def __init__(self) -> None:
        self._readers = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_READERS))
        self._streams: set[asyncio.Task[None]] = set()

    def end_streams(self) -> None:
        """A health watch never ends by itself, and would take up all of a drain."""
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
            elif (request := await anext(requests(context), None)) is not None:
                call = handler.unary_unary or handler.unary_stream
                if response := await call(request, context):
                    await context.write(response)

        async def handle(_: object, context: Context) -> None:
            self._streams.add(stream := asyncio.create_task(answer(context)))
            try:
                await asyncio.wait([stream])
            finally:
                self._streams.remove(stream)
                stream.cancel()
            if not stream.cancelled():
                stream.result()

        serve: Any = grpc.stream_stream_rpc_method_handler
        return serve(handle, response_serializer=handler.response_serializer)

    async def _read(self, method: str, context: Context) -> bytes | None:
        """None once the caller has finished, or has gone quiet."""
        data = None
        with suppress(TimeoutError):
            async with self._readers[method], asyncio.timeout(_READ_SECONDS):
                data = await context.read()
        if not isinstance(data, bytes):
            return None
        if len(data) > _MOST_BYTES:
            del data
            cause = f"a health or reflection request has at most {_MOST_BYTES} bytes"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, cause)
        return data
