"""Loads the images that a request names: by data URL, by http(s) URL, or by hash."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import pybase64

from mmstitch.errors import InvalidImageError
from mmstitch.media.intake import check_limit, image_label, prefix_errors
from mmstitch.runtime.call import this_call
from mmstitch.settings import Limits
from mmstitch.types.prompt import Image
from mmstitch_gateway.frontends.http.downloads import Downloader
from mmstitch_gateway.tasks import gather_or_cancel

_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_NOT_DATA = b"= \t\r\n"


async def load_images(urls: Sequence[str], downloader: Downloader, limits: Limits) -> list[Image]:
    """The image of each URL. They load at the same time, and a repeated URL loads once."""
    check_limit(len(urls), "images", limits.max_request_images, "--max-request-images")
    downloaded = 0

    def count(more: int) -> None:
        nonlocal downloaded
        downloaded += more
        check_limit(downloaded, "downloaded bytes", limits.max_request_bytes, "--max-request-bytes")
        this_call().hold_bytes(more)

    async def load(url: str) -> Image:
        with prefix_errors(image_label(urls.index(url))):
            scheme = url[: url.find(":") + 1]  # not partition, which would copy the rest
            match scheme.lstrip().lower():
                case "data:":
                    return Image(
                        await asyncio.to_thread(_decode_data_url, url, limits.max_image_bytes)
                    )
                case "sha256:":
                    return Image(sha256=url.partition(":")[2].strip())
                case "http:" | "https:":
                    return Image(await downloader.download(url.strip(), count))
            raise InvalidImageError(
                "its URL must be a data URL, an http(s) URL, or sha256:<hex> for a cached image"
            )

    distinct = list(dict.fromkeys(urls))
    images = await gather_or_cancel(map(load, distinct))
    by_url = dict(zip(distinct, images, strict=True))
    return [by_url[url] for url in urls]


def _decode_data_url(url: str, max_bytes: int) -> bytes:
    """A data URL's bytes. Its media type is ignored: it is often wrong, and the bytes tell."""
    start = url.find(",") + 1
    if start == 0:
        raise InvalidImageError("its data URL has no comma before the data")
    header = url[url.index(":") + 1 : start - 1]
    parameters = [parameter.strip().lower() for parameter in header.split(";")]
    if "base64" not in parameters:
        return unquote_to_bytes(url[start:])
    _check_base64_size(url, start, max_bytes)
    payload = url[start:]
    with suppress(ValueError):  # the usual form, without two more passes over it
        return pybase64.b64decode(payload, validate=True)
    # Clients also send percent escapes, the URL-safe alphabet, line breaks, and no padding.
    data = unquote_to_bytes(payload).translate(_STANDARD_ALPHABET, _NOT_DATA)
    padding = b"=" * (-len(data) % 4)
    try:
        return pybase64.b64decode(data + padding, validate=True)
    except ValueError:
        raise InvalidImageError("its data URL is not valid base64") from None


def _check_base64_size(url: str, start: int, max_bytes: int) -> None:
    """Refuse an image that is too large, before it is decoded.

    Percent escapes hide the size. Such an image is checked once it is decoded, as all are.
    """
    digits = len(url) - start
    if digits * 3 // 4 > max_bytes and "%" not in url:
        digits -= sum(url.count(c, start) for c in _NOT_DATA.decode() if c in url)
        check_limit(digits * 3 // 4, "bytes", max_bytes, "--max-image-bytes")
