"""Errors on the wire: a canonical code, and our reason in a google.rpc.ErrorInfo."""

from collections.abc import Iterable

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from mmstitch import errors

_DOMAIN = "mmstitch"
_DETAILS_KEY = "grpc-status-details-bin"
# A status travels in trailers, which clients cap at 8 KiB. The message is there twice, once
# percent-encoded, beside up to 64 hashes.
_MAX_MESSAGE_BYTES = 400
_MAX_HASHES = 64

_CODES: dict[type[errors.MmstitchError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.InvalidImageError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.InvalidVideoError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.LimitExceededError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ContextLengthError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.PermissionDeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.UnknownImageError: grpc.StatusCode.NOT_FOUND,
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.UnsupportedError: grpc.StatusCode.UNIMPLEMENTED,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.CacheFullError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.NotStoredError: grpc.StatusCode.ABORTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.IncompatibleError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.BackendError: grpc.StatusCode.INTERNAL,
}
_BY_REASON = {kind.reason: kind for kind in _CODES}


def to_status(error: errors.MmstitchError) -> grpc.Status:
    info = error_details_pb2.ErrorInfo(reason=error.reason, domain=_DOMAIN)
    if isinstance(error, errors.UnknownImageError):
        info.metadata["sha256"] = ",".join(error.hashes[:_MAX_HASHES])
    kind = _BY_REASON.get(error.reason, type(error))  # a subclass shares its parent's reason
    code = _CODES.get(kind, grpc.StatusCode.INTERNAL)
    encoded = str(error).encode(errors="replace")
    message = encoded[:_MAX_MESSAGE_BYTES].decode(errors="ignore")  # the cut may split a character
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(info)
    return rpc_status.to_status(status)


def from_rpc_error(error: grpc.aio.AioRpcError, peer: str) -> errors.MmstitchError:
    """Our error as the peer raised it, or the nearest one for a failure of gRPC itself."""
    message = error.details() or error.code().name
    if info := _error_info(error):
        return error_with_reason(info.reason, message, info.metadata["sha256"].split(","))
    match error.code():
        # A server that shuts down cancels the calls that it has not begun or cannot finish.
        case grpc.StatusCode.UNAVAILABLE | grpc.StatusCode.CANCELLED:
            return errors.UnavailableError(f"cannot reach {peer}: {message}")
        case grpc.StatusCode.DEADLINE_EXCEEDED:
            return errors.DeadlineExceededError(f"{peer} did not answer in time")
        # Our own overload has a reason. Without one, this is gRPC's cap on a message's size.
        case grpc.StatusCode.RESOURCE_EXHAUSTED:
            return errors.LimitExceededError(
                f"the request is too large for {peer} (--max-request-bytes): {message}"
            )
        case grpc.StatusCode.UNIMPLEMENTED:
            return errors.IncompatibleError(f"{peer} is another service or version: {message}")
    return errors.MmstitchError(f"{peer} failed: {message}")


def error_with_reason(reason: str, message: str, hashes: Iterable[str]) -> errors.MmstitchError:
    """The error that a peer has named. `hashes` are those that it may not have known."""
    if reason == errors.UnknownImageError.reason:
        return errors.UnknownImageError(hashes)
    return _BY_REASON.get(reason, errors.MmstitchError)(message)


def is_lost_connection(error: grpc.aio.AioRpcError) -> bool:
    """Whether the peer could not be reached, as opposed to having answered UNAVAILABLE itself."""
    return error.code() is grpc.StatusCode.UNAVAILABLE and _error_info(error) is None


def _error_info(error: grpc.aio.AioRpcError) -> error_details_pb2.ErrorInfo | None:
    details = (error.trailing_metadata() or {}).get(_DETAILS_KEY)
    if isinstance(details, bytes):
        for detail in status_pb2.Status.FromString(details).details:
            info = error_details_pb2.ErrorInfo()
            if detail.Unpack(info) and info.domain == _DOMAIN:
                return info
    return None
