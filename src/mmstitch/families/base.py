"""What a family's module gives, through its `load(checkpoint, image_options)`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import PositiveInt

from mmstitch.checkpoint import Checkpoint, Config, parse_config
from mmstitch.errors import SetupError
from mmstitch.layout import Layout, Size


@dataclass(frozen=True)
class Geometry(ABC):
    """Pure arithmetic from a size to a layout. The tokenizer and the encoder both use it.

    The fields of a subclass are part of the cache fingerprint. Floating-point steps keep the
    order of the family's reference: exact fractions give other grids on some sizes.
    """

    @abstractmethod
    def layout(self, size: Size) -> Layout:
        """Raises InvalidImageError for a size that the model cannot process."""

    @abstractmethod
    def worst_case(self) -> Size:
        """A size with the most embedding rows."""


@dataclass(frozen=True)
class Family:
    geometry: Geometry
    image_options: Config  # with the values in force
    image_token_id: int  # the placeholder, and the ID at every position that takes a row
    embedding_width: int
    context_length: int


class TextConfig(Config):
    hidden_size: PositiveInt
    max_position_embeddings: PositiveInt


def read_text_config(checkpoint: Checkpoint) -> TextConfig:
    section = checkpoint.config.get("text_config") or {}
    if not section.keys() >= TextConfig.model_fields.keys():
        # Some checkpoints omit every key that has its default value. Asking transformers for
        # the defaults costs seconds, so it is done only then.
        from transformers import CONFIG_MAPPING

        if (model_type := section.get("model_type", "llama")) in CONFIG_MAPPING:
            section = CONFIG_MAPPING[model_type]().to_dict() | section
    return parse_config(TextConfig, section, "config.json: text_config")


_C = TypeVar("_C", bound=Config)


def resolve_options(kind: type[_C], overrides: Mapping[str, str], **defaults: Any) -> _C:
    """The checkpoint's values for a family's image options, under the user's overrides."""
    if unknown := sorted(overrides.keys() - kind.model_fields.keys()):
        known = ", ".join(kind.model_fields) or "none"
        raise SetupError(f"unknown image option {unknown[0]!r}; this family has: {known}")
    return parse_config(kind, {**defaults, **overrides}, "image option")
