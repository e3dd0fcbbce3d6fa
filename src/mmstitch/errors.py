"""Every failure that mmstitch reports. Each transport maps these classes in one table."""

from collections.abc import Iterable
from typing import ClassVar

from pydantic import ValidationError


class MmstitchError(Exception):
    """The root of all errors. `reason` is stable and machine-readable; the message is neither."""

    reason: ClassVar[str] = "INTERNAL"


class SetupError(MmstitchError):
    """A service or command cannot start with its settings, checkpoint or machine."""

    reason = "SETUP"


class InvalidRequestError(MmstitchError):
    """The request is wrong, and sending it again will not help."""

    reason = "INVALID_REQUEST"

    def __init__(self, message: object, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # the field of an HTTP request's body that is wrong, if one is


class InvalidImageError(InvalidRequestError):
    """An image is broken, or has a shape that the model cannot take."""

    reason = "INVALID_IMAGE"


class InvalidVideoError(InvalidRequestError):
    """A video is broken, or has a length or shape that the model cannot take."""

    reason = "INVALID_VIDEO"


class LimitExceededError(InvalidRequestError):
    """The request is past a size limit."""

    reason = "LIMIT_EXCEEDED"


class ContextLengthError(InvalidRequestError):
    """The expanded prompt does not fit the model's context."""

    reason = "CONTEXT_LENGTH_EXCEEDED"


class UnauthenticatedError(MmstitchError):
    """The request has no API key, or one that is not known."""

    reason = "UNAUTHENTICATED"


class PermissionDeniedError(MmstitchError):
    """The request needs an admin key."""

    reason = "PERMISSION_DENIED"


class UnknownImageError(MmstitchError):
    """Images named by hash are not cached. Send the bytes of those in `hashes`."""

    reason = "UNKNOWN_IMAGE"

    def __init__(self, hashes: Iterable[str], names: Iterable[str] = ()) -> None:
        """`names` are for the message, if the caller knows the images by other than the hashes."""
        self.hashes = tuple(hashes)
        super().__init__(f"not in the cache, send the bytes of: {', '.join(names or self.hashes)}")


class UnknownModelError(MmstitchError):
    """The backend serves no model or LoRA adapter of that name."""

    reason = "UNKNOWN_MODEL"


class UnsupportedError(MmstitchError):
    """This deployment does not offer the operation."""

    reason = "UNSUPPORTED"


class OverloadedError(MmstitchError):
    """A load limit is reached. Try again later."""

    reason = "OVERLOADED"


class CacheFullError(MmstitchError):
    """Warming an image would make Redis evict other entries."""

    reason = "CACHE_FULL"


class NotStoredError(MmstitchError):
    """An image was encoded for warming, but Redis did not take its entry."""

    reason = "NOT_STORED"


class UnavailableError(MmstitchError):
    """A service cannot be reached. Try again later."""

    reason = "UNAVAILABLE"


class DeadlineExceededError(MmstitchError):
    """The caller's time ran out."""

    reason = "DEADLINE_EXCEEDED"


class IncompatibleError(MmstitchError):
    """Two services disagree about the model."""

    reason = "INCOMPATIBLE"


class BackendError(MmstitchError):
    """The language model's server took the request, and failed."""

    reason = "BACKEND_FAILED"


def unforeseen_error() -> MmstitchError:
    """The error to report for an unexpected exception, whose own text may quote the request."""
    return MmstitchError("internal error; see the log")


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The dotted path and the message of a validation error's first entry."""
    problem = error.errors(include_input=False)[0]
    path = ".".join(map(str, problem["loc"]))
    return path, problem["msg"].removeprefix("Value error, ")
