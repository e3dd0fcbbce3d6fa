"""Writes to a call that streams both ways, without losing the status that ends it.

A write fails when the call ends under it. grpc.aio then gives the call a status of its own making,
INTERNAL, before or after the true one arrives. A caller that believed it would not fail over.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar, cast

import grpc

_T = TypeVar("_T")
_BidiCall: TypeAlias = "grpc.aio.StreamStreamCall[Any, Any]"

_FAILED_WRITE = (grpc.StatusCode.INTERNAL, "Internal error from Core")
_STATUS_WAIT_SECONDS = 5  # ample: the call has ended, so its status is about to be delivered


class RequestWriter:
    """The sending half of a call. Make it as soon as the call is made."""

    def __init__(self, call: _BidiCall) -> None:
        self._call = call
        self._has_status = asyncio.Event()
        self._code = grpc.StatusCode.UNAVAILABLE  # if no status ever comes
        self._details = "a write failed"
        self._trailers = grpc.aio.Metadata()
        call.add_done_callback(self._keep_status)

    async def write(self, request: Any) -> None:
        """If the call has ended, raises an AioRpcError with its true status."""
        try:
            await self._call.write(request)
        except (asyncio.InvalidStateError, grpc.aio.AioRpcError):
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_status.wait(), _STATUS_WAIT_SECONDS)
            headers = grpc.aio.Metadata()
            raise grpc.aio.AioRpcError(self._code, headers, self._trailers, self._details) from None

    def _keep_status(self, call: Any) -> None:
        """Save the first true status at once, before gRPC can overwrite it with its own."""
        code = _result_now(call.code())
        details = _result_now(call.details())
        if (code, details) == _FAILED_WRITE or self._has_status.is_set():
            return
        self._code = code
        self._details = details
        self._trailers = _result_now(call.trailing_metadata())
        self._has_status.set()


def _result_now(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """The result of a coroutine that has nothing to wait for."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(_T, end.value)
    coroutine.close()
    raise RuntimeError("the call has no status yet")
