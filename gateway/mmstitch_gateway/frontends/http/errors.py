"""Our errors as HTTP replies: one table of statuses, and a body in OpenAI's shape."""

import json
from typing import Any

from fastapi import Response

from mmstitch import errors


class BodyTooLargeError(errors.LimitExceededError):
    """A request's body is past its size limit, which HTTP has a status of its own for."""


_STATUSES: dict[type[errors.MmstitchError], int] = {
    errors.InvalidRequestError: 400,
    errors.UnknownImageError: 400,
    errors.UnauthenticatedError: 401,
    errors.PermissionDeniedError: 403,
    errors.UnknownModelError: 404,
    BodyTooLargeError: 413,
    errors.OverloadedError: 429,
    errors.MmstitchError: 500,
    errors.UnsupportedError: 501,
    errors.IncompatibleError: 502,
    errors.BackendError: 502,
    errors.UnavailableError: 503,
    errors.DeadlineExceededError: 504,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def status_of(error: errors.MmstitchError) -> int:
    """The status of the error's nearest class in the table."""
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def error_body(error: errors.MmstitchError) -> dict[str, Any]:
    status = status_of(error)
    body: dict[str, Any] = {
        "message": str(error),
        "type": _error_type(status),
        "param": error.field if isinstance(error, errors.InvalidRequestError) else None,
        "code": error.reason.lower(),
    }
    if isinstance(error, errors.UnknownImageError):
        body["sha256"] = error.hashes
    return {"error": body}


def _error_type(status: int) -> str:
    if status == 429:
        return "rate_limit_error"
    return "invalid_request_error" if status < 500 else "server_error"


def error_response(error: errors.MmstitchError, status: int | None = None) -> Response:
    status = status or status_of(error)
    return Response(
        json.dumps(error_body(error)),
        status_code=status,
        headers=_HEADERS.get(status),
        media_type="application/json",
    )
