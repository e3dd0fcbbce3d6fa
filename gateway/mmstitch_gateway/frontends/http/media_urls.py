"""Loads the images and videos that a request names: by data URL, by http(s) URL, or by hash."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from mmstitch.media.intake import check_limit, prefix_errors
from mmstitch.runtime.call import this_call
from mmstitch.runtime.priority import FairThreads
from mmstitch.runtime.tasks import gather_or_cancel
from mmstitch_gateway.core.gateway import Gateway
from mmstitch_gateway.core.request_files import RequestFile, RequestVideo
from mmstitch_gateway.frontends.http import video_kwargs
from mmstitch_gateway.frontends.http.data_urls import DataUrl
from mmstitch_gateway.frontends.http.downloads import Downloader
from mmstitch_gateway.frontends.http.frame_lists import is_frame_list_url, pack_frame_list
from mmstitch_gateway.frontends.http.media_fields import MediaFields, MediaSource
from mmstitch_gateway.frontends.http.media_kinds import MediaKind
from mmstitch_gateway.json_object import JsonObject


@dataclass(frozen=True)
class LoadedMedia:
    """A request's media, as the core takes them."""

    files: list[RequestFile]  # the images, and then the videos
    processor_kwargs: JsonObject | None


class _DownloadedBytes:
    """Counts a request's downloads. It may outlive the loader, which holds the whole body."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = 0

    def add(self, more: int) -> None:
        self._total += more
        check_limit(self._total, "downloaded bytes", self._limit, "--max-request-bytes")
        this_call().request_bytes.grow(more)


class MediaLoader:
    """Loads one request's files. Links load at the same time, and a repeated one loads once."""

    def __init__(
        self, fields: MediaFields, gateway: Gateway, downloader: Downloader, threads: FairThreads
    ) -> None:
        self._fields = fields
        self._intake = gateway.intake
        self._limits = gateway.settings.limits
        self._images = MediaKind.images(gateway.settings)
        self._videos = MediaKind.videos(gateway.settings)
        self._downloader = downloader
        self._threads = threads
        self._namespace = this_call().caller.namespace
        self._downloaded = _DownloadedBytes(self._limits.max_request_bytes)
        self._decoding = asyncio.Lock()  # one request takes one thread

    async def load(self) -> LoadedMedia:
        fields = self._fields
        unit = "images and videos" if fields.videos else "images"
        check_limit(len(fields.urls), unit, self._limits.max_request_images, "--max-request-images")
        processor_kwargs = self._processor_kwargs()
        parts = [(fields.images, self._images), (fields.videos, self._videos)]
        loads = (self._load_all(sources, kind) for sources, kind in parts if sources)
        files = [file for of_kind in await gather_or_cancel(loads) for file in of_kind]
        return LoadedMedia(files, processor_kwargs)

    def _processor_kwargs(self) -> JsonObject | None:
        """All of the request's options, in the one field where the core reads them."""
        fields = self._fields
        if not fields.videos:
            return fields.processor_kwargs
        are_lists = [is_frame_list_url(source.url) for source in fields.videos]
        if not any(are_lists):
            fields.video_kwargs.require_no_source()
        options = fields.video_kwargs.file_options(self._intake.video_option_names)
        if all(are_lists):
            video_kwargs.refuse_sampling_options(fields.processor_kwargs)
            options = {}
        # Checked alone, so that an error names their own field, and before anything is downloaded.
        alone = video_kwargs.with_video_options(None, options)
        self._intake.options(alone, [RequestVideo()], video_kwargs.FIELD)
        return video_kwargs.with_video_options(fields.processor_kwargs, options)

    async def _load_all(self, sources: Sequence[MediaSource], kind: MediaKind) -> list[RequestFile]:
        urls = [source.url for source in sources]

        async def load(url: str | DataUrl) -> RequestFile:
            with prefix_errors(kind.label(urls.index(url))):
                return await self._load_one(url, kind)

        given = (source.url for source in sources if source.url != "" or not source.uuid)
        distinct = list(dict.fromkeys(given))
        by_url = dict(zip(distinct, await gather_or_cancel(map(load, distinct)), strict=True))
        no_file = kind.file_type()
        return [replace(by_url.get(source.url, no_file), uuid=source.uuid) for source in sources]

    async def _load_one(self, url: str | DataUrl, kind: MediaKind) -> RequestFile:
        if isinstance(url, DataUrl):
            return await self._decode(url, kind)
        scheme = url[: url.find(":") + 1]  # not partition, which would copy the rest
        match scheme.lstrip().lower():
            case "data:":
                return await self._decode(DataUrl.of(url), kind)
            case "sha256:":
                return kind.file_type(sha256=url.partition(":")[2].strip())
            case "http:" | "https:":
                return await self._fetch(url.strip(), kind)
        raise kind.invalid(
            f"its URL must be a data URL, an http(s) URL, or sha256:<hex> for a cached {kind.noun}"
        )

    async def _decode(self, url: DataUrl, kind: MediaKind) -> RequestFile:
        async with self._decoding:
            if kind is self._videos and is_frame_list_url(url):
                kwargs = self._fields.video_kwargs
                pack = partial(pack_frame_list, url, kwargs, self._images, self._videos)
                return RequestVideo((await self._threads.run(self._namespace, pack)).data)
            return kind.file_type(await self._threads.run(self._namespace, url.decode, kind))

    async def _fetch(self, url: str, kind: MediaKind) -> RequestFile:
        arguments = (url, kind, self._namespace, self._downloaded.add)
        fetched = await self._downloader.fetch(*arguments)
        if isinstance(fetched, bytes):
            return kind.file_type(fetched)
        download = partial(self._downloader.download, *arguments)
        return kind.file_type(sha256=fetched.sha256, download=download)


def bytes_saved_by_decoding(fields: MediaFields, files: Sequence[RequestFile]) -> int:
    """How much smaller the files are than the data URLs that they came from."""
    return sum(
        len(url.text) - len(file.data or b"")
        for url, file in zip(fields.urls, files, strict=True)
        if isinstance(url, DataUrl)
    )
