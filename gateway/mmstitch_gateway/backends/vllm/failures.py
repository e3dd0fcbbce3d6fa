"""Translates vLLM's error replies into our errors."""

import json
import re

from mmstitch import errors
from mmstitch_gateway.json_object import JsonObject

_MAX_MESSAGE_CHARACTERS = 1000
# After a validation error's causes, vLLM adds the place in its own source that raised it.
_SOURCE_LOCATION = re.compile(r'\s+File ".*', re.DOTALL)
_ITEM_TOO_LARGE = re.compile(
    r"(?P<modality>\w+) item with (?P<rows>\d+) embedding tokens.* encoder cache size (?P<room>\d+)"
)


class UnreachableError(errors.UnavailableError):
    """A vLLM server takes no connection, or its engine has died, so it may restart."""


class EngineDiedError(UnreachableError):
    """A server answers, but its engine has died."""


class BrokenConnectionError(errors.UnavailableError):
    """One connection broke. Whether its server has died is for the health check to say."""


def from_response(status: int, content: bytes, server: str) -> errors.MmstitchError:
    """The error for a reply whose status is not 200. `server` names it in the message."""
    try:
        error = json.loads(content)["error"]
    except (ValueError, LookupError, TypeError):
        error = None  # a proxy's page, or a route that is not there
    return from_error(error if isinstance(error, dict) else {}, status, server)


def from_error(error: JsonObject, status: int, server: str) -> errors.MmstitchError:
    """The error for vLLM's `error` object, from a reply or from a stream's event."""
    message = _SOURCE_LOCATION.sub("", str(error.get("message", f"status {status}")))
    message = message[:_MAX_MESSAGE_CHARACTERS]
    match status:
        case 400 if too_large := _ITEM_TOO_LARGE.search(message):
            return _item_too_large(server, **too_large.groupdict())
        case 400 | 422:
            return errors.InvalidRequestError(message, field=error.get("param"))
        case 401:
            return errors.IncompatibleError(f"{server} wants another key (--backend-api-key)")
        case 403 if "--enable-scale-out" in message:
            return errors.IncompatibleError(f"{server} must be started with --enable-scale-out")
        case 404 if error.get("param") == "model":
            return errors.UnknownModelError(message)
        case 413:
            return errors.LimitExceededError(f"the request is too large for {server}: {message}")
        case 429:
            return errors.OverloadedError(f"{server} is busy: {message}")
        case 502 | 503 | 504:
            return errors.UnavailableError(f"{server} cannot serve: {message}")
        case 500 if "EngineCore" in message:  # its process goes on answering for some seconds
            return EngineDiedError(f"the engine of {server} has died")
        case _ if status >= 500:
            return errors.BackendError(f"{server} failed: {message}")
    return errors.IncompatibleError(
        f"{server} is not vLLM 0.32 or later with --enable-scale-out: {message}"
    )


def _item_too_large(server: str, modality: str, rows: str, room: str) -> errors.InvalidRequestError:
    """vLLM's own message names --limit-mm-per-prompt, which sets this size only indirectly."""
    return errors.InvalidRequestError(
        f"one {modality} takes {rows} rows, and the encoder cache of {server} holds {room}; "
        f"start vLLM with --max-num-batched-tokens {rows} or more, "
        f"or set {modality} options that give fewer rows"
    )
