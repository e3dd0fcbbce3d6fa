"""A request's images as a frontend hands them over, and how each gets its hash and size."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from mmstitch.errors import UnavailableError, UnknownImageError
from mmstitch.media.intake import InspectedImage, image_label, prefix_errors, require_hash
from mmstitch.runtime.inspector import Inspector
from mmstitch.types.prompt import Image
from mmstitch_gateway.core.fleet_cache import FleetCache
from mmstitch_gateway.replicas.replica import REPLICA_ERRORS
from mmstitch_gateway.tasks import gather_or_cancel, map_with_backpressure

logger = logging.getLogger(__name__)

Download = Callable[[], Awaitable[bytes]]

_MAX_UUID_CHARACTERS = 80  # in a message


@dataclass(frozen=True)
class RequestImage(Image):
    """An image of a request, with the two further ways that HTTP has of naming one."""

    # The caller's own name for it. Alone, it means the image that last came with that name.
    uuid: str | None = None
    # For a link that still has the file of `sha256`: gets that file, if the cache needs it.
    download: Download | None = field(default=None, repr=False)

    @property
    def has_only_uuid(self) -> bool:
        return bool(self.uuid) and self.data is None and self.sha256 is None


class ImageIdentifier:
    """Finds the hash and the size of each of one request's images. No pixels are decoded."""

    def __init__(self, inspector: Inspector, cache: FleetCache) -> None:
        self._inspector = inspector
        self._cache = cache
        # By hash, for the links that were not downloaded: the cache may yet lose their entries.
        self.downloads: dict[str, Download] = {}

    async def identify(self, images: Sequence[RequestImage]) -> list[InspectedImage]:
        """Raises UnknownImageError for those that have no file, and that the cache lacks."""
        resolved = await self._resolve_uuids(images)
        inspected = await self._inspector.inspect_all(resolved, self._cache.namespace)
        inspected = await self._add_sizes(inspected)
        inspected = await self._download_unknown(resolved, inspected)
        _require_known(images, inspected)
        await self._record_uuids(images, inspected)
        for index, (image, found) in enumerate(zip(resolved, inspected, strict=True)):
            if image.download and found.data is None:
                sha256 = require_hash(found)
                download = partial(self._download_same, index, image.download, sha256)
                self.downloads.setdefault(sha256, download)
        return inspected

    async def _resolve_uuids(self, images: Sequence[RequestImage]) -> list[RequestImage]:
        """A lone uuid gets its image from the same request, or else its hash from the cache."""
        by_uuid = {image.uuid: image for image in images if not image.has_only_uuid}
        uuids = [uuid for uuid in _uuids(images) if uuid not in by_uuid]
        hashes = await map_with_backpressure(self._cache.get_alias, uuids)
        unknown = [uuid for uuid, sha256 in zip(uuids, hashes, strict=True) if sha256 is None]
        if unknown:
            raise UnknownImageError((), list(map(_describe_uuid, unknown)))
        for uuid, sha256 in zip(uuids, hashes, strict=True):
            by_uuid[uuid] = RequestImage(sha256=sha256, uuid=uuid)
        return [by_uuid[image.uuid] if image.has_only_uuid else image for image in images]

    async def _add_sizes(self, images: list[InspectedImage]) -> list[InspectedImage]:
        """A bare hash gets its size from an upload in the same request, or else from the cache."""
        known = {require_hash(image): image for image in images if image.data}
        bare_hashes = dict.fromkeys(require_hash(image) for image in images if not image.size)
        statuses = await map_with_backpressure(
            self._cache.lookup, [sha256 for sha256 in bare_hashes if sha256 not in known]
        )
        for status in statuses:
            known[status.sha256] = InspectedImage(
                sha256=status.sha256, size=status.size, has_more_frames=status.has_more_frames
            )
        return [image if image.size else known[require_hash(image)] for image in images]

    async def _download_unknown(
        self, images: Sequence[RequestImage], inspected: list[InspectedImage]
    ) -> list[InspectedImage]:
        """Download the links whose entries have left the cache, each once."""
        first_index: dict[Download, int] = {}
        for index, image in enumerate(images):
            if image.download and not inspected[index].size:
                first_index.setdefault(image.download, index)
        if not first_index:
            return inspected

        async def download(link: Download) -> InspectedImage:
            with prefix_errors(image_label(first_index[link])):
                return await self._download(link)

        files = await gather_or_cancel(map(download, first_index))
        by_link = dict(zip(first_index, files, strict=True))
        by_hash = {file.sha256: file for file in files}
        completed = []
        for image, found in zip(images, inspected, strict=True):
            if image.download in by_link:
                found = by_link[image.download]
            elif not found.size:  # a bare hash may name one of these files
                found = by_hash.get(found.sha256, found)
            completed.append(found)
        return completed

    async def _download(self, link: Download) -> InspectedImage:
        return await self._inspector.inspect(Image(await link()), self._cache.namespace)

    async def _download_same(self, index: int, link: Download, sha256: str) -> bytes:
        """The prompt is laid out by now, so no other file will do."""
        image = await self._download(link)
        if image.sha256 != sha256 or image.data is None:
            raise UnavailableError(f"{image_label(index)} has just changed at its URL; try again")
        return image.data

    async def _record_uuids(
        self, images: Sequence[RequestImage], inspected: Sequence[InspectedImage]
    ) -> None:
        """A request that has its images does not fail because their names cannot be recorded."""
        hashes = {
            image.uuid: require_hash(found)
            for image, found in zip(images, inspected, strict=True)
            if image.uuid and not image.has_only_uuid
        }
        try:
            await map_with_backpressure(
                lambda uuid: self._cache.set_alias(uuid, hashes[uuid]), list(hashes)
            )
        except REPLICA_ERRORS as error:
            logger.debug("a uuid is not recorded: %s", error)


def _uuids(images: Sequence[RequestImage]) -> list[str]:
    return list(dict.fromkeys(image.uuid for image in images if image.uuid))


def _require_known(images: Sequence[RequestImage], inspected: Sequence[InspectedImage]) -> None:
    names: dict[str, str] = {}  # as the caller named them, by hash
    for image, found in zip(images, inspected, strict=True):
        if not found.size:
            sha256 = require_hash(found)
            names[sha256] = _describe_uuid(str(image.uuid)) if image.has_only_uuid else sha256
    if names:
        raise UnknownImageError(names, names.values())


def _describe_uuid(uuid: str) -> str:
    return f"the uuid {uuid[:_MAX_UUID_CHARACTERS]!r}"
