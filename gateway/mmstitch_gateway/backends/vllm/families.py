"""How vLLM's model class for each family takes an image's embedding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mmstitch.types.layout import Grid

GridKwargs = Mapping[str, Sequence[int]]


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


def _qwen_grid(grids: Mapping[str, Grid]) -> GridKwargs:
    frames = 1
    return {"image_grid_thw": (frames, *grids["patches"])}


def _deepseek_grid(grids: Mapping[str, Grid]) -> GridKwargs:
    return {"llm_grid": grids["cells"]}


_INPUTS = {
    "deepseek_v41": VllmInput(as_image_embeds=True, grid_kwargs=_deepseek_grid),
    "gemma3": VllmInput(needs_connector=True),
    "gemma4": VllmInput(needs_connector=True),
    "glm4v": VllmInput(as_image_embeds=True, grid_kwargs=_qwen_grid),
    "idefics3": VllmInput(as_image_embeds=True),
    "paddleocr_vl": VllmInput(grid_kwargs=_qwen_grid, needs_connector=True, refuses_inline=True),
    "qwen2_vl": VllmInput(as_image_embeds=True, grid_kwargs=_qwen_grid),
    "qwen3_vl": VllmInput(as_image_embeds=True, grid_kwargs=_qwen_grid),
}


def vllm_input(family_name: str) -> VllmInput:
    return _INPUTS.get(family_name, VllmInput())
