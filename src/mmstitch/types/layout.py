"""What replaces an image's placeholder in a prompt, before any vocabulary is involved."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mmstitch.types.enums import ReplyEnum


class Size(NamedTuple):
    """A size in pixels."""

    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @property
    def pixels(self) -> int:
        return self.width * self.height


class Grid(NamedTuple):
    """A count of rows and columns: of tiles, of patches or of tokens."""

    rows: int
    columns: int

    @property
    def area(self) -> int:
        return self.rows * self.columns


class RowRole(ReplyEnum):
    """What an embedding row stands for. All but IMAGE are learned vectors."""

    IMAGE = "image"
    NEWLINE = "newline"
    SEPARATOR = "separator"
    START = "start"
    END = "end"


@dataclass(frozen=True)
class Text:
    """Text in the model's own format. At either end of a layout, it joins the prompt's text."""

    text: str


@dataclass(frozen=True)
class Token:
    """One vocabulary token. The vocabulary must have it."""

    spelling: str


@dataclass(frozen=True)
class Rows:
    """Positions that hold the image token and take the embedding's next `count` rows."""

    count: int
    role: RowRole = RowRole.IMAGE
    position_grid: Grid | None = None  # as in Run
    bidirectional: bool = False  # as in Run
    position_times: tuple[int, ...] = ()  # as in Run


Part = Text | Token | Rows


@dataclass(frozen=True)
class Layout:
    """How a model family resizes and tiles one image, and what stands for it in the prompt.

    It follows from the image's size alone, so the tokenizer and the encoder agree on it.
    """

    size: Size  # the picture as displayed
    canvas: Size  # what it is resized or padded to
    content: Size  # the picture inside the canvas
    grids: Mapping[str, Grid]  # by the family's own names for them
    parts: tuple[Part, ...]  # what replaces the placeholder, in order
    pieces: int  # how many tiles or views the tower encodes
    patches: int  # the tower's tokens over all pieces: the unit of its queue and batches
    first_resize: Size | None = None  # where the reference reaches the canvas in two resizes

    @property
    def embedding_count(self) -> int:
        """How many rows the image's embedding has."""
        return sum(part.count for part in self.parts if isinstance(part, Rows))
