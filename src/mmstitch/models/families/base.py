"""What a family's module gives, through its `load(checkpoint, image_options)`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import AliasChoices, PositiveInt

from mmstitch.errors import InvalidImageError, SetupError
from mmstitch.models.checkpoint import Checkpoint, Config, parse_config
from mmstitch.types.layout import Grid, Layout, RowRole, Rows, Size

IMAGE_TOKEN_KEYS = AliasChoices("image_token_id", "image_token_index")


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


def lines(cells: Grid) -> tuple[Rows, ...]:
    """A grid in reading order, with a learned newline after each line."""
    return (Rows(cells.columns), Rows(1, RowRole.NEWLINE)) * cells.rows


def require_visible(size: Size, resized: Size) -> None:
    if min(resized) < 1:
        raise InvalidImageError(f"{size} is too thin for this model: its short side vanishes")


@dataclass(frozen=True)
class Placeholder:
    """The image token stands at every position that takes a row, and is usually the placeholder."""

    token_id: int | None  # from the config; None where only the vocabulary knows it
    spellings: tuple[str, ...]  # under which the family's vocabularies have that token
    # Where the placeholder is text with the image's number in it: what precedes and follows that.
    numbered_tag: tuple[str, str] | None = None
    marker: str | None = None  # where the placeholder is another token: its spelling


@dataclass(frozen=True)
class Family:
    geometry: Geometry
    image_options: Config  # with the values in force
    placeholder: Placeholder
    embedding_width: int
    context_length: int
    embedding_levels: int = 1  # a row is this many vectors of the language model's width
    part_separator: str = "\n"  # joins a message's parts for a template that takes only strings
    control_tokens: tuple[str, ...] = ()  # beyond the special ones and those in the template
    fallback_template: str | None = None  # for a checkpoint that has no chat template


class TextConfig(Config):
    hidden_size: PositiveInt
    max_position_embeddings: PositiveInt


def read_text_config(checkpoint: Checkpoint) -> TextConfig:
    return checkpoint.parse_with_defaults(TextConfig, "text_config", "llama")


_C = TypeVar("_C", bound=Config)


def resolve_options(kind: type[_C], overrides: Mapping[str, str], **defaults: Any) -> _C:
    """The checkpoint's values for a family's image options, under the user's overrides."""
    if unknown := sorted(overrides.keys() - kind.model_fields.keys()):
        known = ", ".join(kind.model_fields) or "none"
        raise SetupError(f"unknown image option {unknown[0]!r}; this family has: {known}")
    return parse_config(kind, {**defaults, **overrides}, "image option")
