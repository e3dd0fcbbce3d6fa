"""From a video's file to its plan, within the limits."""

import hashlib
import math

from mmstitch.media.intake import check_limit
from mmstitch.media.workers import video_jobs
from mmstitch.models.families.video.base import VideoGeometry
from mmstitch.settings import VideoLimits
from mmstitch.types.video import PlannedVideo


def plan_video(
    file: bytes, geometry: VideoGeometry, limits: VideoLimits, scan_seconds: float
) -> PlannedVideo:
    """Scan a video, and choose its frames. It blocks, and decodes no frame but the first.

    Raises InvalidVideoError, or LimitExceededError with the flag that sets the limit.
    """
    check_video_bytes(len(file), limits)
    video = video_jobs.scan(file, scan_seconds)
    seconds = math.ceil(video.duration)
    check_limit(seconds, "seconds", limits.max_video_seconds, "--max-video-seconds")
    check_limit(video.size.pixels, "pixels a frame", limits.max_video_pixels, "--max-video-pixels")
    plan = geometry.plan(video)
    rows = geometry.layout(plan).embedding_count
    flags = "--max-video-rows; --video-options can ask for fewer"
    check_limit(rows, "embedding rows", limits.max_video_rows, flags)
    return PlannedVideo(hashlib.sha256(file).hexdigest(), plan)


def check_video_bytes(size: int, limits: VideoLimits) -> None:
    check_limit(size, "bytes", limits.max_video_bytes, "--max-video-bytes")
