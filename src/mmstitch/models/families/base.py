"""The interface of a model family: its module's `load(checkpoint, image_options)` gives a Family.

The words that all families use:

- patch: a square of pixels, which is one token of the vision tower.
- cell: a square of patches that the tower merges into one embedding row.
- piece: a tile, or a view of the whole image, that the tower encodes independently.
- canvas: the size that the image is resized or padded to before it is cut up.
- reference: the model's own preprocessing code, whose results we must match exactly.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from pydantic import AliasChoices, PositiveInt, ValidationError

from mmstitch.errors import InvalidImageError, SetupError, first_problem
from mmstitch.models.checkpoint import Checkpoint, ConfigSection, parse_config
from mmstitch.models.facts import DigestedConfig, Facts
from mmstitch.types.layout import Grid, Layout, RowRole, Rows, Size

# Configs use either name.
IMAGE_TOKEN_KEYS = AliasChoices("image_token_id", "image_token_index")


@dataclass(frozen=True)
class Geometry(ABC):
    """A family's pure arithmetic from an image's size to its layout, for tokenizer and encoder.

    Floating-point steps keep the order of the family's reference: exact fractions give other
    grids on some sizes. Each image option is a field of the same name, which a request may change.
    So a tower reads from the layout all that depends on one.
    """

    facts: ClassVar[Facts]  # the fields that go into the cache fingerprint

    def fact_values(self) -> dict[str, Any]:
        return self.facts.select(vars(self))

    @abstractmethod
    def layout(self, size: Size) -> Layout:
        """How an image is cut up, and what replaces its placeholder in a prompt.

        Raises InvalidImageError for a size that the model cannot process.
        """

    @abstractmethod
    def worst_case(self) -> Size:
        """An image size that gives the most embedding rows."""

    def worst_layout(self) -> Layout:
        return self.layout(self.worst_case())


def lines(cells: Grid) -> tuple[Rows, ...]:
    """The rows of a grid in reading order, with a learned newline row after each line."""
    return (Rows(cells.columns), Rows(1, RowRole.NEWLINE)) * cells.rows


def require_visible(size: Size, resized: Size) -> None:
    """Raise InvalidImageError if resizing leaves a side with no pixels."""
    if min(resized) < 1:
        raise InvalidImageError(f"{size} is too thin for this model: its short side vanishes")


@dataclass(frozen=True)
class Placeholder:
    """How a prompt marks an image's place, and the image token that the mark expands into.

    The image token stands at every position that takes a row. Usually it is the mark as well.
    """

    token_id: int | None  # from the config; None where only the vocabulary knows it
    spellings: tuple[str, ...]  # the image token's, in the family's various vocabularies
    # If the mark is text with the image's number in it: what precedes and follows the number.
    numbered_tag: tuple[str, str] | None = None
    marker: str | None = None  # if the mark is another token: its spelling


@dataclass(frozen=True)
class Family:
    """All that the services know of a model, apart from its vocabulary and its weights."""

    geometry: Geometry
    image_options: DigestedConfig  # the checkpoint's values, overridden by --image-options
    placeholder: Placeholder
    embedding_width: int
    context_length: int
    # Where transformers' processor takes an image option under another name: ours, by its path.
    option_aliases: Mapping[str, str] = field(default_factory=dict)
    embedding_levels: int = 1  # a row is this many vectors of the language model's width
    part_separator: str = "\n"  # joins a message's parts for a template that takes only strings
    control_tokens: tuple[str, ...] = ()  # beyond the special ones and those in the template
    # The tokens around an image that the reference takes from the tokenizer's config, by key.
    named_tokens: Mapping[str, str] = field(default_factory=dict)
    # How the name of the reference's image processor starts. Another class resizes its own way.
    image_processors: tuple[str, ...] = ("",)
    fallback_template: str | None = None  # for a checkpoint that has no chat template
    orders_tool_results: bool = False  # the model takes them in the order of their calls


class TextConfig(ConfigSection):
    """The language model's sizes."""

    hidden_size: PositiveInt
    max_position_embeddings: PositiveInt


def read_text_config(checkpoint: Checkpoint) -> TextConfig:
    """For families that accept any language model. transformers assumes Llama by default."""
    return checkpoint.parse_with_defaults(TextConfig, "text_config", "llama")


class SavedOptionError(SetupError):
    """An image option's value in the checkpoint is bad. `load_family` adds the file's name."""


_Options = TypeVar("_Options", bound=ConfigSection)


def resolve_options(
    kind: type[_Options], overrides: Mapping[str, str], **defaults: Any
) -> _Options:
    """A family's image options: the user's `overrides`, or else the checkpoint's `defaults`."""
    try:
        return parse_options(kind, overrides, defaults, "image option")
    except SetupError as error:
        saved_fault = _fault(kind, defaults)
        if saved_fault and str(error) == f"image option: {saved_fault}":
            raise SavedOptionError(saved_fault) from None
        raise


def _fault(kind: type[ConfigSection], values: Mapping[str, Any]) -> str | None:
    try:
        kind.model_validate(values)
    except ValidationError as error:
        return ": ".join(first_problem(error))
    return None


def parse_options(
    kind: type[_Options], overrides: Mapping[str, str], defaults: Mapping[str, Any], noun: str
) -> _Options:
    """Raises SetupError for an unknown name or a bad value, and calls the option a `noun`."""
    if unknown := sorted(overrides.keys() - kind.model_fields.keys()):
        known = ", ".join(kind.model_fields) or "none"
        raise SetupError(f"unknown {noun} {unknown[0]!r}; this family has: {known}")
    return parse_config(kind, {**defaults, **overrides}, noun)
