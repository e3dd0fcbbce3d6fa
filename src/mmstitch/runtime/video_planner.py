"""From a video's scan to its plan, within the limits."""

import math

from mmstitch.errors import IncompatibleError, LimitExceededError
from mmstitch.media.intake import check_limit
from mmstitch.models.video_fitting import advice_before_tokenizing, advice_to_fit, room_for_prompt
from mmstitch.models.video_variants import VideoVariant
from mmstitch.settings import VideoLimits
from mmstitch.types.video import VideoInfo, VideoLayout, VideoPlan


def lay_out_video(
    video: VideoInfo, variant: VideoVariant, limits: VideoLimits, context_length: int | None = None
) -> VideoLayout:
    """Choose a video's frames and their size.

    Raises InvalidVideoError, or LimitExceededError with the flag that sets the limit.
    The options that such an error advises fit `context_length` too.
    """
    seconds = math.ceil(video.longest_time)
    check_limit(seconds, "seconds", limits.max_video_seconds, "--max-video-seconds")
    check_limit(video.size.pixels, "pixels a frame", limits.max_video_pixels, "--max-video-pixels")
    layout = variant.layout(video)
    try:
        rows = layout.embedding_count
        check_limit(rows, "embedding rows", limits.max_video_rows, "--max-video-rows")
    except LimitExceededError as error:
        if context_length:
            tokens = min(limits.max_video_rows, room_for_prompt(context_length))
            advice = advice_before_tokenizing(variant.geometry, layout, tokens)
        else:
            advice = advice_to_fit(variant.geometry, [video], limits.max_video_rows)
        raise LimitExceededError(f"{error}{advice}") from None
    return layout


def check_plan(plan: VideoPlan, variant: VideoVariant, limits: VideoLimits) -> None:
    """Check a gateway's plan. Following another than our own would put other rows under its key."""
    if lay_out_video(plan.video, variant, limits).plan != plan:
        raise IncompatibleError("this service would sample other frames than its caller's plan has")


def check_scan(plan: VideoPlan | None, found: VideoInfo | None) -> None:
    """Check that a gateway's plan, if there is one, is for the video that we have found."""
    if plan and plan.video != found:
        raise IncompatibleError(
            f"its caller planned for {plan.video}, but this service finds {found}; "
            "give all services one version of PyAV"
        )
