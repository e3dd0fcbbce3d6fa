"""A service's intake of videos: a hash and a scan, off the event loop and shared fairly."""

import asyncio
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from cachetools import LRUCache

from mmstitch.errors import InvalidVideoError
from mmstitch.media.intake import (
    InspectedVideo,
    check_limit,
    check_listed_frames,
    prefix_errors,
    video_label,
)
from mmstitch.media.quarantine import Quarantine
from mmstitch.media.workers import video_jobs
from mmstitch.media.workers.jobs import HARMFUL_FILE_ERRORS
from mmstitch.runtime.priority import Priority, PrioritySemaphore, run_to_end
from mmstitch.settings import DEFAULT_NAMESPACE, Limits, VideoLimits
from mmstitch.types.prompt import Video, parse_sha256
from mmstitch.types.video import VideoInfo

_SCANNERS = 2  # apart from the readers of images' headers, which take a hundredth as long
_KNOWN_VIDEOS = 20_000


class VideoInspector:
    """Hashes videos, and scans them in media workers. A known file is only hashed."""

    def __init__(self, limits: Limits, video_limits: VideoLimits, quarantine: Quarantine) -> None:
        self._limits = limits
        self._video_limits = video_limits
        self._quarantine = quarantine
        # By namespace too, or a fast reply would tell one tenant what another has sent.
        self._known: LRUCache[tuple[str, str], VideoInfo] = LRUCache(_KNOWN_VIDEOS, _weight)
        self._slots = PrioritySemaphore(_SCANNERS, spare=1)
        self._threads = ThreadPoolExecutor(self._slots.max_holders, "scan")

    async def inspect(self, video: Video, namespace: str) -> InspectedVideo:
        """Raises InvalidVideoError unless it is a hash, or a whole file with the hash claimed."""
        claimed_hash = None if video.sha256 is None else parse_sha256(video.sha256)
        file = video.data
        if not file:
            if claimed_hash is None:
                raise InvalidVideoError("it is empty: it has no bytes or hash")
            return InspectedVideo(claimed_hash, info=None)
        check_video_bytes(len(file), self._video_limits)
        sha256 = (await asyncio.to_thread(hashlib.sha256, file)).hexdigest()
        if claimed_hash not in (None, sha256):
            raise InvalidVideoError(f"its bytes hash to {sha256}, not {claimed_hash}")
        self._quarantine.check(namespace, sha256)
        info = self._known.get((namespace, sha256)) or await self._scan(file, namespace, sha256)
        return InspectedVideo(sha256, info, file)

    async def inspect_all(self, videos: Sequence[Video], namespace: str) -> list[InspectedVideo]:
        """Inspect a request's videos in turn. An error names its video by number."""
        check_limit(len(videos), "videos", self._limits.max_request_images, "--max-request-images")
        inspected = []
        for index, video in enumerate(videos):
            with prefix_errors(video_label(index)):
                inspected.append(await self.inspect(video, namespace))
        return inspected

    async def _scan(self, file: bytes, namespace: str, sha256: str) -> VideoInfo:
        async with self._slots.take(Priority(namespace=namespace)):
            self._quarantine.check(namespace, sha256)  # a copy of it may have been ahead
            if known := self._known.get((namespace, sha256)):
                return known
            try:
                info = await run_to_end(
                    self._threads, video_jobs.scan, file, self._limits.max_header_seconds
                )
            except HARMFUL_FILE_ERRORS as error:
                raise self._quarantine.add(namespace, sha256, error) from None
        if info.listed_frames:
            await asyncio.to_thread(check_listed_frames, file, info.size, self._limits)
        self._known[namespace, sha256] = info
        return info


def _weight(info: VideoInfo) -> int:
    """Sixteen listed frames take about as much memory as the rest of a VideoInfo."""
    return 1 + len(info.listed_frames) // 16


def check_video_bytes(size: int, limits: VideoLimits) -> None:
    check_limit(size, "bytes", limits.max_video_bytes, "--max-video-bytes")


def inspect_video_file(file: bytes, limits: Limits, video_limits: VideoLimits) -> InspectedVideo:
    """`VideoInspector.inspect` for a command, which has no event loop."""
    inspector = VideoInspector(limits, video_limits, Quarantine())
    return asyncio.run(inspector.inspect(Video(file), DEFAULT_NAMESPACE))
