"""The serving end of a gRPC call: admission, checks of the request, and our errors as statuses."""

import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError

from mmstitch.errors import InvalidRequestError, MmstitchError
from mmstitch.runtime.admission import Admission, Headers, request_id
from mmstitch.runtime.call import REQUEST_ID_HEADER, STRICT_HEADER, Call
from mmstitch.runtime.rpc.sizes import check_sizes
from mmstitch.runtime.rpc.unknown_fields import check_known_fields
from mmstitch.wire.status import to_status

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# The gateway's health check of its peers, and how any caller learns a service's features.
_GET_INFO = "GetInfo"


class CallStream:
    """A call's reads and writes, within the limits. A servicer gets it as its gRPC context."""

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


class AdmissionInterceptor(grpc.aio.ServerInterceptor):
    """Admits each call to a service's own methods, and checks its request before the servicer runs.

    It serves each method as if its requests were a stream, which is the same on the wire. Otherwise
    gRPC would receive and parse a request, of up to 256 MiB, before we could refuse it.
    """

    def __init__(
        self,
        service: ServiceDescriptor,
        admission: Admission,
        max_images: int,
        max_prompt_bytes: int,
    ) -> None:
        self._methods = {f"/{service.full_name}/{m.name}": m for m in service.methods}
        self._admission = admission
        self._max_images = max_images
        self._max_prompt_bytes = max_prompt_bytes

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        method = self._methods.get(details.method)
        if method is None:
            return handler
        headers = {k: v for k, v in details.invocation_metadata if isinstance(v, str)}

        async def handle(_: object, context: Context) -> Any:
            call_id = request_id(headers)
            trailers: tuple[Any, ...] = ((REQUEST_ID_HEADER, call_id),)
            context.set_trailing_metadata(trailers)
            if STRICT_HEADER in headers:
                await context.send_initial_metadata(((STRICT_HEADER, "1"),))
            try:
                with self._admit(method, call_id, headers) as call:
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

        make_handler: Any = grpc.stream_unary_rpc_method_handler
        if method.server_streaming:
            make_handler = grpc.stream_stream_rpc_method_handler
        return make_handler(handle, response_serializer=handler.response_serializer)

    def _admit(
        self, method: MethodDescriptor, call_id: str, headers: Headers
    ) -> AbstractContextManager[Call]:
        if method.name != _GET_INFO:
            return self._admission.admit(method.name, call_id, headers)
        # It needs a key, but must answer under overload, and is too frequent to record.
        self._admission.authenticate(headers)
        return nullcontext(Call(call_id))

    async def _receive(
        self, method: MethodDescriptor, handler: Any, call: Call, context: Context
    ) -> Any:
        async with self._admission.receiving(call, is_opaque=True) as arrival:
            data = await context.read()
            if not isinstance(data, bytes):  # also when gRPC has refused it for its size
                raise InvalidRequestError("the call has no request")
            arrival.add(len(data))
        check_sizes(data, method.input_type, self._max_images, self._max_prompt_bytes)
        try:
            request = handler.request_deserializer(data)
        except DecodeError:
            raise InvalidRequestError(f"the request is not a {method.input_type.name}") from None
        # A newer caller sends GetInfo before it can know which fields this service has.
        if method.name != _GET_INFO:
            check_known_fields(request)
        return request
