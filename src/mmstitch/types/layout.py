"""What replaces an image's placeholder in a prompt, before any vocabulary is involved."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple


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
    rows: int
    columns: int

    @property
    def area(self) -> int:
        return self.rows * self.columns


class RowRole(StrEnum):
    """What an embedding row stands for. All but IMAGE are learned vectors."""

    IMAGE = "image"
    NEWLINE = "newline"
    SEPARATOR = "separator"
    START = "start"
    END = "end"


@dataclass(frozen=True)
class Text:
    """Text in the model's own format. First or last, it merges with the prompt's own."""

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
    position_grid: Grid | None = None  # see Run, for both
    bidirectional: bool = False


Part = Text | Token | Rows


@dataclass(frozen=True)
class Layout:
    size: Size  # the picture as displayed
    canvas: Size  # what it is resized or padded to
    content: Size  # the picture inside the canvas
    grids: Mapping[str, Grid]
    parts: tuple[Part, ...]
    pieces: int  # how many tiles or views the tower encodes
    patches: int  # the tower's tokens over all pieces: the unit of its queue and batches

    @property
    def embedding_count(self) -> int:
        return sum(part.count for part in self.parts if isinstance(part, Rows))
