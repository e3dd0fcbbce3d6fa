"""Reads the file that a data URL holds, or that an http(s) URL names."""

from urllib.parse import unquote_to_bytes

import httpx
import pybase64

import mmstitch
from mmstitch.errors import InvalidRequestError, LimitExceededError
from mmstitch_cli.units import readable_bytes

_TIMEOUT_SECONDS = 30
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(name: str) -> bool:
    return name[:16].lstrip().lower().startswith("data:")


def is_http_url(name: str) -> bool:
    return name[:16].lstrip().lower().startswith(("http://", "https://"))


def read_url(url: str, max_bytes: int) -> bytes:
    """Raises InvalidRequestError with the cause. `max_bytes` bounds a download."""
    return decode_data_url(url) if is_data_url(url) else _download(url.strip(), max_bytes)


def decode_data_url(url: str) -> bytes:
    """The base64 may be unpadded, wrapped, URL-safe or percent-encoded, as for the gateway."""
    try:
        text = unquote_to_bytes(url.partition(",")[2]).translate(_FROM_URL_SAFE, b"= \t\r\n")
        return pybase64.b64decode(text + b"=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise InvalidRequestError("the data URL does not hold base64") from None


def _download(url: str, max_bytes: int) -> bytes:
    headers = {"User-Agent": f"mmstitch/{mmstitch.__version__}"}
    data = bytearray()
    try:
        with httpx.stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        ) as response:
            if response.is_error:
                raise InvalidRequestError(f"the server answered {response.status_code}")
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > max_bytes:
                    raise LimitExceededError(f"it is larger than {readable_bytes(max_bytes)}")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        cause = str(error) or type(error).__name__
        raise InvalidRequestError(f"cannot download it: {cause}") from None
    return bytes(data)
