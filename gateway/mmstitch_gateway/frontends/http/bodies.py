"""Reads a request's body, checking each limit before the work that it bounds."""

import re

from starlette.requests import Request

from mmstitch.errors import LimitExceededError
from mmstitch.runtime.call import this_call
from mmstitch_gateway.frontends.http.errors import BodyTooLargeError

_DATA_URL = re.compile(rb'"\s*data:', re.IGNORECASE)
_JSON_GROWTH = 3  # an escape such as \u00e9 is three times as long as its text


async def read_body(request: Request, limit: int) -> bytes:
    """The whole body. Its bytes count against the gateway's budget until the request ends."""
    announced = int(request.headers.get("content-length", 0))
    _check_length(announced, limit)
    this_call().hold_bytes(announced)
    chunks = []
    length = 0
    async for chunk in request.stream():
        length += len(chunk)
        _check_length(length, limit)
        if length > announced:
            this_call().hold_bytes(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _check_length(length: int, limit: int) -> None:
    if length > limit:
        raise BodyTooLargeError(
            f"the request is over the limit of {limit} bytes (--max-request-bytes)"
        )


def check_prompt_size(body: bytes, max_prompt_bytes: int) -> None:
    """Refuse a body that is too large without its data URLs, before it is parsed.

    Parsed, JSON of small values takes fifty times its size. This check is rough: the tokenizer
    checks the prompt itself.
    """
    position = 0
    room = _JSON_GROWTH * max_prompt_bytes  # for what is outside data URLs
    while position + room < len(body):
        url = _DATA_URL.search(body, position, position + room)
        if not url:
            raise LimitExceededError(
                f"without its images, the request is over the limit of {max_prompt_bytes} bytes "
                "(--max-prompt-bytes)"
            )
        room -= url.end() - position
        position = body.find(b'"', url.end())  # skip to the URL's end
        if position < 0:
            return
