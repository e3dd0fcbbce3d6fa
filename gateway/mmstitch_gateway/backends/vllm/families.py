"""How vLLM's model class for each family takes the embedding of an image or a video."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mmstitch.models.checkpoint import Checkpoint
from mmstitch.types.layout import Grid
from mmstitch.types.results import PlacedImage
from mmstitch_gateway.backends.vllm.video_time import second_per_grid

# An item's arguments beside its rows: each a vector of integers, or one float.
GridKwargs = Mapping[str, Sequence[int] | float]


@dataclass(frozen=True)
class VllmInput:
    """What vLLM needs for one family. By default, rows go as prompt embeddings."""

    # Whether the class takes them as `image_embeds` instead.
    as_image_embeds: bool = False
    # The arguments that the class reads beside the rows, made from the image's grids.
    grid_kwargs: Callable[[Mapping[str, Grid]], GridKwargs] = lambda _: {}
    # For a class that takes no `image_embeds`, and attends to images differently from text.
    needs_connector: bool = False
    # For such a class with M-RoPE: vLLM does not number prompt embeddings by row and column.
    refuses_inline: bool = False
    # For a class that must get a video as one `video` item, to number it along time: that item's
    # arguments. Without them, each frame or pair of frames goes as an image does.
    video_kwargs: Callable[[PlacedImage, Checkpoint], GridKwargs] | None = None


def _qwen_grid(grids: Mapping[str, Grid]) -> GridKwargs:
    frames = 1
    return {"image_grid_thw": (frames, *grids["patches"])}


def _qwen2_video(video: PlacedImage, checkpoint: Checkpoint) -> GridKwargs:
    (run,) = video.placements[0].runs
    pairs = len(run.position_times)
    return {
        "video_grid_thw": (pairs, *video.grids["patches"]),
        "second_per_grid_ts": second_per_grid(run.position_times, checkpoint),
    }


def _deepseek_grid(grids: Mapping[str, Grid]) -> GridKwargs:
    return {"llm_grid": grids["cells"]}


_INPUTS = {
    "deepseek_v41": VllmInput(as_image_embeds=True, grid_kwargs=_deepseek_grid),
    "gemma3": VllmInput(needs_connector=True),
    "gemma4": VllmInput(needs_connector=True),
    "glm4v": VllmInput(as_image_embeds=True, grid_kwargs=_qwen_grid),
    "idefics3": VllmInput(as_image_embeds=True),
    "paddleocr_vl": VllmInput(grid_kwargs=_qwen_grid, needs_connector=True, refuses_inline=True),
    "qwen2_vl": VllmInput(as_image_embeds=True, grid_kwargs=_qwen_grid, video_kwargs=_qwen2_video),
    "qwen3_vl": VllmInput(as_image_embeds=True, grid_kwargs=_qwen_grid),
}


def vllm_input(family_name: str) -> VllmInput:
    return _INPUTS.get(family_name, VllmInput())
