"""Keeps a gateway of release 0.1 from answering a request without the fields that it does not know.

Asking for its features is not enough: during an upgrade, the next call may reach another replica.
So such a call sends a header, which only a newer gateway sends back before it answers.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import grpc

from mmstitch.errors import UnsupportedError
from mmstitch.runtime.call import STRICT_HEADER
from mmstitch.v1 import gateway_pb2

_Call = TypeVar("_Call", bound=grpc.aio.Call)

# How release 0.1 may refuse what is left of a request without those fields.
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND)


async def start_call(
    method: Callable[..., _Call],
    request: Any,
    peer: str,
    *,
    timeout: float | None,
    metadata: Sequence[tuple[str, str]],
) -> _Call:
    """Start a call to a gateway. Raises UnsupportedError if that would drop a part of it."""
    field = _newer_field(request)
    if field is None:
        return method(request, timeout=timeout, metadata=metadata)
    call = method(request, timeout=timeout, metadata=(*metadata, (STRICT_HEADER, "1")))
    try:
        if (await call.initial_metadata()).get(STRICT_HEADER):
            return call
        await _raise_other_failure(call)
        raise UnsupportedError(
            f"{peer} has a replica of release 0.1, which drops {field}; upgrade it"
        )
    except BaseException:
        call.cancel()
        raise


async def _raise_other_failure(call: Any) -> None:
    """A call that reached no gateway has no headers either, and keeps its own error."""
    try:
        await (call.read() if isinstance(call, grpc.aio.UnaryStreamCall) else call)
    except grpc.aio.AioRpcError as error:
        if error.code() not in _REFUSALS:
            raise


def _newer_field(request: Any) -> str | None:
    """What the request has that release 0.1 does not know, in words for a message."""
    if isinstance(request, gateway_pb2.WarmRequest):
        return "videos" if request.HasField("video") else None
    if request.videos:
        return "videos"
    if isinstance(request, gateway_pb2.LookupCacheRequest):
        return None
    chat = request.prompt.chat
    if chat.add_special_tokens:
        return "add_special_tokens"
    kinds = {part.WhichOneof("part") for message in chat.messages for part in message.parts}
    if "video_index" in kinds:
        return "videos"
    return "tool references" if "tool_reference" in kinds else None
