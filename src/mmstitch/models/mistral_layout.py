"""A checkpoint in Mistral's own layout: params.json, consolidated.safetensors and tekken.json."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, SavedConfig

TEKKEN_FILE = "tekken.json"
_WEIGHTS_FILE = "consolidated.safetensors"
ROTATED_WEIGHTS = (".attention.wq.weight", ".attention.wk.weight")  # see `rope_row_order`


@dataclass(frozen=True)
class MistralCheckpoint(Checkpoint):
    """Its `config` is params.json, and its `image_config` is a section of tekken.json."""

    config_file = "params.json"

    @cached_property
    def tekken(self) -> dict[str, Any]:
        """tekken.json, which must exist, without its long vocabulary."""
        self.file(TEKKEN_FILE)
        return {key: value for key, value in self.read_json(TEKKEN_FILE).items() if key != "vocab"}

    @cached_property
    def _image_settings(self) -> SavedConfig:
        for key in ("multimodal", "image"):  # its older name, and its newer one
            if (values := self.tekken.get(key)) and isinstance(values, dict):
                return SavedConfig(values, f"{TEKKEN_FILE}: {key}")
        raise SetupError(f"{TEKKEN_FILE} has no image section, so the model takes no images")

    @cached_property
    def weights_file(self) -> str:
        return self._whole_or_index(_WEIGHTS_FILE)


def in_layout(checkpoint: Checkpoint, layout: str) -> Checkpoint:
    """The checkpoint as a value of --checkpoint-layout reads it."""
    if layout == "auto":
        has_transformers_config = (checkpoint.folder / Checkpoint.config_file).exists()
        if has_transformers_config or not checkpoint.holds(MistralCheckpoint.config_file):
            return checkpoint
    return MistralCheckpoint(
        checkpoint.name, checkpoint.folder, checkpoint.revision, checkpoint.on_hub
    )


def rope_row_order(rows: int, head_width: int) -> list[int]:
    """The order that takes the rows of a q or k weight from Mistral's layout to transformers'.

    In each head, Mistral's RoPE rotates neighbouring components together. transformers' and ours
    pair a head's first half with its second. So the even rows go first, and then the odd ones.
    """
    return sorted(range(rows), key=lambda row: (row // head_width, row % 2))
