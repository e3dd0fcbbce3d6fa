"""From a request's image URLs to its images."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import pybase64

from mmstitch.errors import InvalidImageError
from mmstitch.media.intake import check_limit, image_label, naming
from mmstitch.runtime.call import this_call
from mmstitch.settings import Limits
from mmstitch.types.prompt import Image
from mmstitch_gateway.openai.downloads import Downloader
from mmstitch_gateway.tasks import all_or_none

_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_NOT_DATA = b"= \t\r\n"


async def load_images(urls: Sequence[str], downloader: Downloader, limits: Limits) -> list[Image]:
    check_limit(len(urls), "images", limits.max_request_images, "--max-request-images")
    downloaded = 0

    def count(more: int) -> None:
        nonlocal downloaded
        downloaded += more
        check_limit(downloaded, "downloaded bytes", limits.max_request_bytes, "--max-request-bytes")
        this_call().hold_bytes(more)

    async def load(url: str) -> Image:
        with naming(image_label(urls.index(url))):
            match url[: url.find(":") + 1].lstrip().lower():  # without a copy of the rest
                case "data:":
                    return Image(await asyncio.to_thread(_decode, url, limits.max_image_bytes))
                case "sha256:":
                    return Image(sha256=url.partition(":")[2].strip())
                case "http:" | "https:":
                    return Image(await downloader.download(url.strip(), count))
            raise InvalidImageError(
                "its URL must be a data URL, an http(s) URL, or sha256:<hex> for a cached image"
            )

    distinct = list(dict.fromkeys(urls))
    images = dict(zip(distinct, await all_or_none(map(load, distinct)), strict=True))
    return [images[url] for url in urls]


def _decode(url: str, most_bytes: int) -> bytes:
    """A data URL's media type is often wrong, and the bytes tell the format anyway."""
    if not (start := url.find(",") + 1):
        raise InvalidImageError("its data URL has no comma before the data")
    header = url[url.index(":") + 1 : start - 1]
    if "base64" not in (parameter.strip().lower() for parameter in header.split(";")):
        return unquote_to_bytes(url[start:])
    _check_base64_size(url, start, most_bytes)
    payload = url[start:]
    with suppress(ValueError):  # the usual form, without two more passes over it
        return pybase64.b64decode(payload, validate=True)
    data = unquote_to_bytes(payload).translate(_STANDARD_ALPHABET, _NOT_DATA)
    try:
        return pybase64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except ValueError:
        raise InvalidImageError("its data URL is not valid base64") from None


def _check_base64_size(url: str, start: int, most_bytes: int) -> None:
    """Escapes hide the size. Such an image is checked once it is decoded, as all are."""
    digits = len(url) - start
    if digits * 3 // 4 > most_bytes and "%" not in url:
        digits -= sum(url.count(c, start) for c in _NOT_DATA.decode() if c in url)
        check_limit(digits * 3 // 4, "bytes", most_bytes, "--max-image-bytes")
