"""The serving end of a gRPC call: admission, size checks, and our errors as statuses."""

import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError

from mmstitch.errors import InvalidRequestError, MmstitchError
from mmstitch.runtime.admission import Admission, request_id
from mmstitch.runtime.call import REQUEST_ID_HEADER, Call
from mmstitch.runtime.rpc.sizes import check_sizes
from mmstitch.wire.status import to_status

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# The gateway's check of its peers. It must answer under overload, and is too frequent to record.
_CHECK = "GetInfo"


class CallStream:
    """What a servicer gets in place of gRPC's context."""

    def __init__(
        self, context: Context, admission: Admission, receive: Callable[[], Awaitable[Any]]
    ) -> None:
        self._context = context
        self._admission = admission
        self._receive = receive

    async def read(self) -> Any:
        """The call's next request, within the same limits as its first."""
        return await self._receive()

    async def write(self, message: Any) -> None:
        await self._admission.send(self._context.write(message))


class Guard(grpc.aio.ServerInterceptor):
    """For a service's own methods.

    It serves each method as if its requests were a stream, which is the same on the wire. Otherwise
    gRPC would receive and parse a request, of up to 256 MiB, before we could refuse it.
    """

    def __init__(
        self,
        service: ServiceDescriptor,
        admission: Admission,
        most_images: int,
        most_prompt_bytes: int,
    ) -> None:
        self._methods = {f"/{service.full_name}/{m.name}": m for m in service.methods}
        self._admission = admission
        self._limits = (most_images, most_prompt_bytes)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if not (method := self._methods.get(details.method)):
            return handler
        headers = {k: v for k, v in details.invocation_metadata if isinstance(v, str)}

        async def handle(_: object, context: Context) -> Any:
            name = request_id(headers)
            trailers: tuple[Any, ...] = ((REQUEST_ID_HEADER, name),)
            context.set_trailing_metadata(trailers)
            try:
                if method.name == _CHECK:
                    self._admission.authenticate(headers)
                    admitted: Any = nullcontext(Call(name, lambda _: None))
                else:
                    admitted = self._admission.admit(method.name, name, headers)
                with admitted as call:
                    if (seconds := context.time_remaining()) is not None:
                        call.deadline = time.monotonic() + seconds
                    receive = partial(self._receive, method, handler, call, context)
                    stream = CallStream(context, self._admission, receive)
                    serve = handler.unary_unary or handler.unary_stream or handler.stream_stream
                    return await serve(await stream.read(), stream)
            except MmstitchError as error:
                status = to_status(error)
                trailers += tuple(status.trailing_metadata)
                await context.abort(status.code, status.details, trailers)

        serve: Any = grpc.stream_unary_rpc_method_handler
        if method.server_streaming:
            serve = grpc.stream_stream_rpc_method_handler
        return serve(handle, response_serializer=handler.response_serializer)

    async def _receive(
        self, method: MethodDescriptor, handler: Any, call: Call, context: Context
    ) -> Any:
        async with self._admission.receiving():
            data = await context.read()
        if not isinstance(data, bytes):  # also when gRPC has refused it for its size
            raise InvalidRequestError("the call has no request")
        call.hold_bytes(len(data))
        check_sizes(data, method.input_type, *self._limits)
        try:
            return handler.request_deserializer(data)
        except DecodeError:
            raise InvalidRequestError(f"the request is not a {method.input_type.name}") from None
