"""Videos and their plans on the wire."""

from mmstitch.errors import InvalidRequestError
from mmstitch.types.prompt import Video
from mmstitch.types.video import VideoInfo, VideoPlan
from mmstitch.v1 import video_pb2
from mmstitch.wire.prompts import size_from_proto, size_to_proto


def video_to_proto(video: Video, plan: VideoPlan | None = None) -> video_pb2.Video:
    return video_pb2.Video(
        data=video.data or b"",
        sha256=video.sha256 or "",
        plan=plan_to_proto(plan) if plan else None,
    )


def video_from_proto(video: video_pb2.Video) -> Video:
    return Video(data=video.data or None, sha256=video.sha256 or None)


def plan_of(video: video_pb2.Video) -> VideoPlan | None:
    return plan_from_proto(video.plan) if video.HasField("plan") else None


def video_info_to_proto(video: VideoInfo) -> video_pb2.VideoInfo:
    return video_pb2.VideoInfo(
        frame_count=video.frame_count,
        fps=video.fps,
        duration_seconds=video.duration,
        size=size_to_proto(video.size),
        rotation=video.rotation,
        listed_frames=video.listed_frames,
    )


def video_info_from_proto(video: video_pb2.VideoInfo) -> VideoInfo:
    """Raises InvalidRequestError for one that no plan can be made from."""
    info = VideoInfo(
        frame_count=video.frame_count,
        fps=video.fps,
        duration=video.duration_seconds,
        size=size_from_proto(video.size),
        rotation=video.rotation,
        listed_frames=tuple(video.listed_frames),
    )
    if not info.is_sound:
        raise InvalidRequestError(
            "a video's frame count, rate, duration and size are all above 0, "
            "and its listed frames ascend and are no more than its count"
        )
    return info


def plan_to_proto(plan: VideoPlan) -> video_pb2.VideoPlan:
    return video_pb2.VideoPlan(
        video=video_info_to_proto(plan.video),
        frames=plan.frames,
        frames_per_piece=plan.frames_per_piece,
        canvas=size_to_proto(plan.canvas),
        first_resize=size_to_proto(plan.first_resize) if plan.first_resize else None,
    )


def plan_from_proto(plan: video_pb2.VideoPlan) -> VideoPlan:
    return VideoPlan(
        video=video_info_from_proto(plan.video),
        frames=tuple(plan.frames),
        frames_per_piece=plan.frames_per_piece,
        canvas=size_from_proto(plan.canvas),
        first_resize=size_from_proto(plan.first_resize) if plan.HasField("first_resize") else None,
    )
