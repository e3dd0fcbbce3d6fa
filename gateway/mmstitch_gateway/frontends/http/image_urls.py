"""Loads the images that a request names: by data URL, by http(s) URL, or by hash."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from mmstitch.errors import InvalidImageError
from mmstitch.media.intake import check_limit, image_label, prefix_errors
from mmstitch.runtime.call import this_call
from mmstitch.runtime.priority import FairThreads
from mmstitch.settings import Limits
from mmstitch_gateway.core.request_files import RequestFile, RequestImage
from mmstitch_gateway.frontends.http.data_urls import DataUrl
from mmstitch_gateway.frontends.http.downloads import Downloader
from mmstitch_gateway.tasks import gather_or_cancel

ImageUrl = str | DataUrl


async def load_images(
    urls: Sequence[ImageUrl],
    downloader: Downloader,
    threads: FairThreads,
    limits: Limits,
    uuids: Sequence[str | None] = (),
) -> list[RequestFile]:
    """The image of each URL. Links load at the same time, and a repeated one loads once.

    `uuids` has the caller's name for each image, if any. With one, the URL may be empty.
    """
    check_limit(len(urls), "images", limits.max_request_images, "--max-request-images")
    namespace = this_call().caller.namespace
    downloaded = 0
    decoding = asyncio.Lock()  # one request takes one thread

    def count(more: int) -> None:
        nonlocal downloaded
        downloaded += more
        check_limit(downloaded, "downloaded bytes", limits.max_request_bytes, "--max-request-bytes")
        this_call().request_bytes.grow(more)

    async def decode(url: DataUrl) -> RequestImage:
        async with decoding:
            return RequestImage(await threads.run(namespace, url.decode, limits.max_image_bytes))

    async def fetch(url: str) -> RequestImage:
        fetched = await downloader.fetch(url, namespace, count)
        if isinstance(fetched, bytes):
            return RequestImage(fetched)
        download = partial(downloader.download, url, namespace, count)
        return RequestImage(sha256=fetched.sha256, download=download)

    async def load(url: ImageUrl) -> RequestImage:
        with prefix_errors(image_label(urls.index(url))):
            if isinstance(url, DataUrl):
                return await decode(url)
            scheme = url[: url.find(":") + 1]  # not partition, which would copy the rest
            match scheme.lstrip().lower():
                case "data:":
                    return await decode(DataUrl.of(url))
                case "sha256:":
                    return RequestImage(sha256=url.partition(":")[2].strip())
                case "http:" | "https:":
                    return await fetch(url.strip())
            raise InvalidImageError(
                "its URL must be a data URL, an http(s) URL, or sha256:<hex> for a cached image"
            )

    named = list(zip_longest(urls, uuids))
    distinct = list(dict.fromkeys(url for url, uuid in named if url != "" or not uuid))
    images = await gather_or_cancel(map(load, distinct))
    by_url = dict(zip(distinct, images, strict=True))
    return [replace(by_url.get(url, RequestImage()), uuid=uuid) for url, uuid in named]


def bytes_saved_by_decoding(urls: Sequence[ImageUrl], images: Sequence[RequestFile]) -> int:
    """How much smaller the files are than the data URLs that they came from."""
    return sum(
        len(url.text) - len(image.data or b"")
        for url, image in zip(urls, images, strict=True)
        if isinstance(url, DataUrl)
    )
