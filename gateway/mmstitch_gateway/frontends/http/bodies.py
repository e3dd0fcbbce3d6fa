"""Reads a request's body, checking each limit before the work that it bounds."""

import re
import secrets
from collections.abc import Collection

from starlette.requests import Request

from mmstitch.errors import InvalidRequestError, LimitExceededError
from mmstitch.runtime.arrivals import Arrival
from mmstitch_gateway.frontends.http.content_encoding import ContentEncodingError, unpacked
from mmstitch_gateway.frontends.http.data_urls import DataUrl
from mmstitch_gateway.frontends.http.errors import BodyTooLargeError

# A parser that finds plain base64 in a request puts this before it, to make it an image's URL.
BASE64_URL_PREFIX = "data:;base64,"

_OPENING_QUOTE = rb'"(?<!\\")'
_URL = rb"\s{0,64}data:"
_BARE = rb'(?P<bare>data"\s{0,64}:\s{0,64}")'
_DATA_URL_START = re.compile(_OPENING_QUOTE + _URL, re.IGNORECASE)
_DATA_URL_OR_BARE_START = re.compile(rb"%b(?:%b|%b)" % (_OPENING_QUOTE, _URL, _BARE), re.IGNORECASE)
_JSON_GROWTH = 3  # an escape such as \u00e9 is three times as long as its text
_QUOTE = b'"'
_BACKSLASH = ord("\\")


async def read_body(request: Request, limit: int, arrival: Arrival) -> bytearray:
    """The whole body, unpacked. Its bytes count against the gateway's budget as they come."""
    announced = int(request.headers.get("content-length", 0))
    _check_length(announced, limit)
    arrival.call.request_bytes.require_room(announced)
    body = bytearray()  # grows in place, where joining the chunks would stall the event loop
    try:
        async for chunk in unpacked(request.stream(), request.headers.get("content-encoding", "")):
            _check_length(len(body) + len(chunk), limit)
            arrival.add(len(chunk))
            body += chunk
    except ContentEncodingError as error:
        raise InvalidRequestError(f"cannot read the body: {error}") from None
    return body


def _check_length(length: int, limit: int) -> None:
    if length > limit:
        raise BodyTooLargeError(
            f"the request is over the limit of {limit} bytes (--max-request-bytes)"
        )


class SplitBody:
    """A JSON body with its data URLs set aside, so that the parser sees only the prompt.

    A parser holds the interpreter's lock, and copies each string: for a body full of images, the
    event loop would stand still. A random placeholder stands for each URL.
    """

    def __init__(
        self, body: bytearray, max_prompt_bytes: int, *, bare_base64: bool = False
    ) -> None:
        """With `bare_base64`, the strings under the key "data" are set aside too."""
        self._start = _DATA_URL_OR_BARE_START if bare_base64 else _DATA_URL_START
        self._max_prompt_bytes = max_prompt_bytes
        self.data_urls: dict[str, DataUrl] = {}  # by the URL that a parser will find in its place
        self._texts: list[memoryview] = []  # what is before each URL, and after the last
        self._split(body)

    def json(self, restoring: Collection[str] = ()) -> bytes:
        """The body with placeholders, except for the keys of `data_urls` in `restoring`."""
        parts: list[bytes | memoryview] = [self._texts[0]]
        for (key, url), text in zip(self.data_urls.items(), self._texts[1:], strict=True):
            placeholder = key.removeprefix(BASE64_URL_PREFIX).encode()
            parts.append(url.text if key in restoring else placeholder)
            parts.append(text)
        self._check_size(sum(map(len, parts)))
        return b"".join(parts)

    def _split(self, body: bytearray) -> None:
        view = memoryview(body)
        prefix = secrets.token_hex(8)
        max_json_bytes = _JSON_GROWTH * self._max_prompt_bytes
        json_bytes = 0  # up to `text_start`
        text_start = 0
        position = 0
        while match := self._start.search(body, position, text_start + max_json_bytes - json_bytes):
            is_bare = match.lastgroup == "bare"
            start = match.end() if is_bare else match.start() + 1
            end = body.find(_QUOTE, start)
            if end < 0:
                break
            position = end + 1
            if body[end - 1] == _BACKSLASH:  # the string may go on, which is the parser's to say
                continue
            placeholder = f"{prefix}-{len(self.data_urls)}"
            key = BASE64_URL_PREFIX + placeholder if is_bare else placeholder
            self.data_urls[key] = DataUrl(view[start:end], is_bare)
            self._texts.append(view[text_start:start])
            json_bytes += start - text_start + len(placeholder)
            text_start = end
        self._texts.append(view[text_start:])

    def _check_size(self, json_bytes: int) -> None:
        """Parsed, JSON of small values takes fifty times its size.

        This check is rough: the tokenizer checks the prompt itself.
        """
        if json_bytes > _JSON_GROWTH * self._max_prompt_bytes:
            raise LimitExceededError(
                f"without its images, the request is over the limit of {self._max_prompt_bytes} "
                "bytes (--max-prompt-bytes)"
            )
