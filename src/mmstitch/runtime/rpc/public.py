"""Bounds the health and reflection calls, which need no key and count against no load limit."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import grpc

from mmstitch.runtime.rpc.interceptor import Context

_MAX_REQUEST_BYTES = 4096
_CONCURRENT_READS = 2  # for each method
_READ_SECONDS = 5
_CONTENDED_READ_SECONDS = 0.1  # after this, a read that has got nothing gives way to a waiter


class _ReadSlots:
    """A semaphore that serves its newest waiter first, so silent callers cannot queue ahead."""

    def __init__(self) -> None:
        self._free = _CONCURRENT_READS
        self.waiters: list[asyncio.Event] = []

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        granted = asyncio.Event()
        self.waiters.append(granted)
        self._grant()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._free += 1
                self._grant()
            else:
                self.waiters.remove(granted)

    def _grant(self) -> None:
        if self._free and self.waiters:
            self._free -= 1
            self.waiters.pop().set()


class PublicInterceptor(grpc.aio.ServerInterceptor):
    """Limits the size and number of health and reflection requests that are being received.

    gRPC has one message limit for a whole server, so any of them could be as large as a request
    full of images. Only a few are therefore read at a time.
    """

    def __init__(self) -> None:
        self._read_slots: defaultdict[str, _ReadSlots] = defaultdict(_ReadSlots)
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
        slots = self._read_slots[method]
        data = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_READ_SECONDS), slots.take():
                data = await _read_unless_wanted(context, slots)
        if not isinstance(data, bytes):
            return None
        if len(data) > _MAX_REQUEST_BYTES:
            del data  # the exception's traceback would keep it in memory
            cause = f"a health or reflection request has at most {_MAX_REQUEST_BYTES} bytes"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, cause)
        return data


async def _read_unless_wanted(context: Context, slots: _ReadSlots) -> object:
    """The next message, or None if none comes soon while another call waits for the slot."""
    read = asyncio.create_task(context.read())
    try:
        while True:
            await asyncio.wait([read], timeout=_CONTENDED_READ_SECONDS)
            if read.done():
                return read.result()
            if slots.waiters:
                return None
    finally:
        read.cancel()
