"""How each of a request's files gets its hash and size: from its bytes, or from the cache."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Generic, TypeVar

from mmstitch.errors import UnavailableError, UnknownImageError
from mmstitch.media.intake import (
    InspectedImage,
    InspectedVideo,
    image_label,
    prefix_errors,
    require_hash,
    video_label,
)
from mmstitch.runtime.inspector import Inspector
from mmstitch.runtime.tasks import gather_or_cancel, map_with_backpressure
from mmstitch.runtime.video_inspector import VideoInspector
from mmstitch.types.prompt import Image, Video
from mmstitch_gateway.core.fleet_cache import FleetCache
from mmstitch_gateway.core.request_files import (
    Download,
    RequestFile,
    RequestImage,
    RequestVideo,
    has_only_uuid,
)
from mmstitch_gateway.replicas.replica import REPLICA_ERRORS

logger = logging.getLogger(__name__)

_File = TypeVar("_File", bound=RequestFile)
_Found = TypeVar("_Found", bound=InspectedImage | InspectedVideo)

_MAX_UUID_CHARACTERS = 80  # in a message


class Identifier(ABC, Generic[_File, _Found]):
    """Finds the hash and the size of each of one request's images, or of each of its videos."""

    def __init__(self, cache: FleetCache) -> None:
        self._cache = cache
        # By hash, for the links that were not downloaded: the cache may yet lose their entries.
        self.downloads: dict[str, Download] = {}
        # For the files that have no bytes, and that the cache lacks: the caller's names, by hash.
        self.unknown: dict[str, str] = {}

    async def identify(self, files: Sequence[_File]) -> list[_Found]:
        """Check `unknown` afterwards. Raises UnknownImageError only for an unknown uuid."""
        resolved = await self._resolve_uuids(files)
        inspected = await self._inspect_all(resolved)
        inspected = await self._add_sizes(inspected)
        inspected = await self._download_unknown(resolved, inspected)
        self.unknown = _unknown(files, inspected)
        if not self.unknown:
            await self._record_uuids(files, inspected)
        for index, (file, found) in enumerate(zip(resolved, inspected, strict=True)):
            if file.download and found.data is None:
                sha256 = require_hash(found)
                download = partial(self._download_same, index, file.download, sha256)
                self.downloads.setdefault(sha256, download)
        return inspected

    @abstractmethod
    def _label(self, index: int) -> str: ...

    @abstractmethod
    def _by_hash(self, sha256: str, uuid: str) -> _File: ...

    @abstractmethod
    async def _inspect_all(self, files: Sequence[_File]) -> list[_Found]: ...

    @abstractmethod
    async def _inspect_bytes(self, data: bytes) -> _Found: ...

    @abstractmethod
    async def _look_up(self, sha256: str) -> _Found:
        """What the cache knows of a file. It has no size if that is nothing."""

    async def _resolve_uuids(self, files: Sequence[_File]) -> list[_File]:
        """A lone uuid gets its file from the same request, or else its hash from the cache."""
        by_uuid = {file.uuid: file for file in files if not has_only_uuid(file)}
        uuids = [uuid for uuid in _uuids(files) if uuid not in by_uuid]
        hashes = await map_with_backpressure(self._cache.get_alias, uuids)
        unknown = [uuid for uuid, sha256 in zip(uuids, hashes, strict=True) if sha256 is None]
        if unknown:
            raise UnknownImageError((), list(map(_describe_uuid, unknown)))
        for uuid, sha256 in zip(uuids, hashes, strict=True):
            by_uuid[uuid] = self._by_hash(str(sha256), uuid)
        return [by_uuid[file.uuid] if has_only_uuid(file) else file for file in files]

    async def _add_sizes(self, files: list[_Found]) -> list[_Found]:
        """A bare hash gets its size from an upload in the same request, or else from the cache."""
        known = {require_hash(file): file for file in files if file.data}
        bare_hashes = dict.fromkeys(require_hash(file) for file in files if not file.size)
        missing = [sha256 for sha256 in bare_hashes if sha256 not in known]
        known |= zip(missing, await map_with_backpressure(self._look_up, missing), strict=True)
        return [file if file.size else known[require_hash(file)] for file in files]

    async def _download_unknown(
        self, files: Sequence[_File], inspected: list[_Found]
    ) -> list[_Found]:
        """Download the links whose entries have left the cache, each once."""
        first_index: dict[Download, int] = {}
        for index, file in enumerate(files):
            if file.download and not inspected[index].size:
                first_index.setdefault(file.download, index)
        if not first_index:
            return inspected

        async def download(link: Download) -> _Found:
            with prefix_errors(self._label(first_index[link])):
                return await self._inspect_bytes(await link())

        downloaded = await gather_or_cancel(map(download, first_index))
        by_link = dict(zip(first_index, downloaded, strict=True))
        by_hash = {found.sha256: found for found in downloaded}
        completed = []
        for file, found in zip(files, inspected, strict=True):
            if file.download in by_link:
                found = by_link[file.download]
            elif not found.size:  # a bare hash may name one of these files
                found = by_hash.get(found.sha256, found)
            completed.append(found)
        return completed

    async def _download_same(self, index: int, link: Download, sha256: str) -> bytes:
        """The prompt is laid out by now, so no other file will do."""
        found = await self._inspect_bytes(await link())
        if found.sha256 != sha256 or found.data is None:
            raise UnavailableError(f"{self._label(index)} has just changed at its URL; try again")
        return found.data

    async def _record_uuids(self, files: Sequence[_File], inspected: Sequence[_Found]) -> None:
        """A request that has its files does not fail because their names cannot be recorded."""
        hashes = {
            file.uuid: require_hash(found)
            for file, found in zip(files, inspected, strict=True)
            if file.uuid and not has_only_uuid(file)
        }
        try:
            await map_with_backpressure(
                lambda uuid: self._cache.set_alias(uuid, hashes[uuid]), list(hashes)
            )
        except REPLICA_ERRORS as error:
            logger.debug("a uuid is not recorded: %s", error)


class ImageIdentifier(Identifier[RequestImage, InspectedImage]):
    """Identifies images by their headers. No pixels are decoded."""

    def __init__(self, inspector: Inspector, cache: FleetCache) -> None:
        super().__init__(cache)
        self._inspector = inspector

    def _label(self, index: int) -> str:
        return image_label(index)

    def _by_hash(self, sha256: str, uuid: str) -> RequestImage:
        return RequestImage(sha256=sha256, uuid=uuid)

    async def _inspect_all(self, files: Sequence[RequestImage]) -> list[InspectedImage]:
        return await self._inspector.inspect_all(files, self._cache.namespace)

    async def _inspect_bytes(self, data: bytes) -> InspectedImage:
        return await self._inspector.inspect(Image(data), self._cache.namespace)

    async def _look_up(self, sha256: str) -> InspectedImage:
        status = await self._cache.lookup(sha256)
        return InspectedImage(
            sha256=sha256, size=status.size, has_more_frames=status.has_more_frames
        )


class VideoIdentifier(Identifier[RequestVideo, InspectedVideo]):
    """Identifies videos by a scan of their packets."""

    def __init__(self, inspector: VideoInspector, cache: FleetCache) -> None:
        super().__init__(cache)
        self._inspector = inspector

    def _label(self, index: int) -> str:
        return video_label(index)

    def _by_hash(self, sha256: str, uuid: str) -> RequestVideo:
        return RequestVideo(sha256=sha256, uuid=uuid)

    async def _inspect_all(self, files: Sequence[RequestVideo]) -> list[InspectedVideo]:
        return await self._inspector.inspect_all(files, self._cache.namespace)

    async def _inspect_bytes(self, data: bytes) -> InspectedVideo:
        return await self._inspector.inspect(Video(data), self._cache.namespace)

    async def _look_up(self, sha256: str) -> InspectedVideo:
        status = await self._cache.lookup_video(sha256)
        return InspectedVideo(sha256, status.video)


def _uuids(files: Sequence[RequestFile]) -> list[str]:
    return list(dict.fromkeys(file.uuid for file in files if file.uuid))


def _unknown(files: Sequence[RequestFile], inspected: Sequence[_Found]) -> dict[str, str]:
    names: dict[str, str] = {}
    for file, found in zip(files, inspected, strict=True):
        if not found.size:
            sha256 = require_hash(found)
            names[sha256] = _describe_uuid(str(file.uuid)) if has_only_uuid(file) else sha256
    return names


def _describe_uuid(uuid: str) -> str:
    return f"the uuid {uuid[:_MAX_UUID_CHARACTERS]!r}"
