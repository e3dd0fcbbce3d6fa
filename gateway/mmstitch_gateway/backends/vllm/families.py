"""How vLLM's model class for each family takes an image's embedding."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from mmstitch.types.layout import Grid

Vectors = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class VllmInput:
    """What vLLM needs for one family. By default, rows go as prompt embeddings."""

    # Whether the class takes them as `image_embeds` instead.
    as_image_embeds: bool = False
    # The integer vectors that the class reads beside the rows, by name, from the image's grids.
    vectors: Callable[[Mapping[str, Grid]], Vectors] = lambda _: {}
    # For a class that takes no `image_embeds`, and attends to images differently from text.
    needs_connector: bool = False


def _qwen_vectors(grids: Mapping[str, Grid]) -> Vectors:
    frames = 1
    return {"image_grid_thw": (frames, *grids["patches"])}


def _deepseek_vectors(grids: Mapping[str, Grid]) -> Vectors:
    return {"llm_grid": grids["cells"]}


_INPUTS = {
    "deepseek_v41": VllmInput(as_image_embeds=True, vectors=_deepseek_vectors),
    "gemma3": VllmInput(needs_connector=True),
    "idefics3": VllmInput(as_image_embeds=True),
    "qwen2_vl": VllmInput(as_image_embeds=True, vectors=_qwen_vectors),
    "qwen3_vl": VllmInput(as_image_embeds=True, vectors=_qwen_vectors),
}


def vllm_input(family_name: str) -> VllmInput:
    return _INPUTS.get(family_name, VllmInput())
