"""The layout of an image or a video, from what its file or its cache entry says of it."""

from mmstitch.cache.entry import EntryHeader
from mmstitch.errors import InvalidVideoError
from mmstitch.media.intake import InspectedFile, InspectedImage, require_hash
from mmstitch.models.variants import Variant
from mmstitch.models.video_variants import VideoVariant
from mmstitch.types.cache_reports import CacheStatus
from mmstitch.types.layout import Layout
from mmstitch.types.video import VideoLayout

MediaVariant = Variant | VideoVariant


def layout_of(variant: MediaVariant, known: CacheStatus) -> Layout | VideoLayout:
    """Raises InvalidRequestError for what the model cannot process."""
    if isinstance(variant, Variant):
        assert known.size is not None
        return variant.layout(known.size)
    if known.video is None:
        raise InvalidVideoError("its cache entry is an image's")
    return variant.layout(known.video)


def status_of_entry(header: EntryHeader) -> CacheStatus:
    embedding = header.embedding
    return CacheStatus(
        embedding.sha256, embedding.image_size, header.has_more_frames, video=header.video
    )


def status_of_upload(upload: InspectedFile, variant: MediaVariant) -> CacheStatus:
    """What its entry will say."""
    if isinstance(upload, InspectedImage):
        return CacheStatus(require_hash(upload), upload.size, upload.has_more_frames)
    assert isinstance(variant, VideoVariant)
    assert upload.info is not None
    plan = variant.layout(upload.info).plan
    return CacheStatus(upload.sha256, upload.size, plan.skips_frames, video=upload.info)
