"""Our errors as HTTP replies: one table of statuses, and a body in each API's shape."""

import json
from collections.abc import Callable

from fastapi import Response

from mmstitch import errors
from mmstitch_gateway.json_object import JsonObject

# Takes an error and its status, and returns the body.
ErrorShape = Callable[[errors.MmstitchError, int], JsonObject]


class BodyTooLargeError(errors.LimitExceededError):
    """A request's body is past its size limit, which HTTP has a status of its own for."""


class NotFoundError(errors.InvalidRequestError):
    """A request names something that this gateway does not keep."""


_STATUSES: dict[type[errors.MmstitchError], int] = {
    errors.InvalidRequestError: 400,
    errors.UnknownImageError: 400,
    errors.UnauthenticatedError: 401,
    errors.PermissionDeniedError: 403,
    errors.UnknownModelError: 404,
    NotFoundError: 404,
    BodyTooLargeError: 413,
    errors.OverloadedError: 429,
    errors.MmstitchError: 500,
    errors.UnsupportedError: 501,
    errors.IncompatibleError: 502,
    errors.BackendError: 502,
    errors.UnavailableError: 503,
    errors.DeadlineExceededError: 504,
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def status_of(error: errors.MmstitchError) -> int:
    """The status of the error's nearest class in the table."""
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def openai_error(error: errors.MmstitchError, status: int) -> JsonObject:
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = {
        "message": str(error),
        "type": "rate_limit_error" if status == 429 else kind,
        "param": error.field if isinstance(error, errors.InvalidRequestError) else None,
    }
    return {"error": body | _details(error)}


def anthropic_error(error: errors.MmstitchError, status: int) -> JsonObject:
    kind = "invalid_request_error" if status < 500 else "api_error"
    body = {"type": _ANTHROPIC_TYPES.get(status, kind), "message": str(error)}
    return {"type": "error", "error": body | _details(error)}


def _details(error: errors.MmstitchError) -> JsonObject:
    """What a program reads in either shape: the reason, and any hashes to upload."""
    details: JsonObject = {"code": error.reason.lower()}
    if isinstance(error, errors.UnknownImageError):
        details["sha256"] = error.hashes
    return details


def error_response(
    error: errors.MmstitchError, shape: ErrorShape = openai_error, status: int | None = None
) -> Response:
    status = status or status_of(error)
    return Response(
        json.dumps(shape(error, status)),
        status_code=status,
        headers=_HEADERS.get(status),
        media_type="application/json",
    )
