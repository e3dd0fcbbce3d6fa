"""Reads a request's body, checking each limit before the work that it bounds."""

import re

from starlette.requests import Request

from mmstitch.errors import LimitExceededError
from mmstitch.runtime.call import this_call
from mmstitch_gateway.openai.errors import BodyTooLargeError

_DATA_URL = re.compile(rb'"\s*data:', re.IGNORECASE)
_JSON_GROWTH = 3  # an escape such as \u00e9 is three times as long as its text


async def read_body(request: Request, limit: int) -> bytes:
    announced = int(request.headers.get("content-length", 0))
    _check_length(announced, limit)
    this_call().hold_bytes(announced)
    chunks, length = [], 0
    async for chunk in request.stream():
        _check_length(length := length + len(chunk), limit)
        if length > announced:
            this_call().hold_bytes(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


def _check_length(length: int, limit: int) -> None:
    if length > limit:
        raise BodyTooLargeError(
            f"the request is over the limit of {limit} bytes (--max-request-bytes)"
        )


def check_prompt_size(body: bytes, most_prompt_bytes: int) -> None:
    """Roughly, before parsing: parsed, JSON of small values takes fifty times its size.

    The tokenizer then checks the prompt itself.
    """
    position, room = 0, _JSON_GROWTH * most_prompt_bytes
    while position + room < len(body):
        url = _DATA_URL.search(body, position, position + room)
        if not url:
            raise LimitExceededError(
                f"without its images, the request is over the limit of {most_prompt_bytes} bytes "
                "(--max-prompt-bytes)"
            )
        room -= url.end() - position
        if (position := body.find(b'"', url.end())) < 0:
            return
