"""The registry of the model families that take video.

It is apart from the images' registry, and read only when a video arrives. So a checkpoint's video
settings can never keep it from serving images, nor change its identity.
"""

from collections.abc import Callable, Mapping

from mmstitch.errors import InvalidRequestError
from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.families.video import gemma4, internvl, qwen2_5_vl, qwen2_vl, qwen3_vl, smolvlm
from mmstitch.models.families.video.base import VideoFamily

# By config.json's model_type.
VIDEO_FAMILIES: dict[str, Callable[[Checkpoint, Mapping[str, str]], VideoFamily]] = {
    "gemma4": gemma4.load,
    "internvl": internvl.load,
    "qwen2_5_vl": qwen2_5_vl.load,
    "qwen2_vl": qwen2_vl.load,
    "qwen3_5": qwen3_vl.load,
    "qwen3_5_moe": qwen3_vl.load,
    "qwen3_vl": qwen3_vl.load,
    "qwen3_vl_moe": qwen3_vl.load,
    "smolvlm": smolvlm.load,
}


def load_video_family(checkpoint: Checkpoint, video_options: Mapping[str, str]) -> VideoFamily:
    """Raises InvalidRequestError if the model takes no video, and SetupError for bad settings."""
    model_type = str(checkpoint.config.get("model_type"))
    if model_type not in VIDEO_FAMILIES:
        raise InvalidRequestError(
            f"video is not supported for the model type {model_type!r}; "
            f"it is for: {', '.join(VIDEO_FAMILIES)}"
        )
    return VIDEO_FAMILIES[model_type](checkpoint, video_options)
