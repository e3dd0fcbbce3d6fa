"""What a caller gets back: token IDs with placements, embeddings, and answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import numpy.typing as npt

from mmstitch.types.layout import Grid, RowRole, Size

Timings = Mapping[str, float]  # milliseconds by stage


@dataclass(frozen=True)
class Run:
    """Consecutive prompt positions that take consecutive rows of an image's embedding."""

    offset: int
    length: int
    first_row: int
    role: RowRole
    position_grid: Grid | None = None  # the model numbers them by row and column (M-RoPE)
    bidirectional: bool = False  # each of them attends to all of them, the later ones too


@dataclass(frozen=True)
class Placement:
    """One occurrence of an image in a prompt. Positions outside its runs are ordinary tokens."""

    offset: int
    length: int
    runs: tuple[Run, ...]


@dataclass(frozen=True)
class PlacedImage:
    sha256: str | None  # None for an image given by size alone
    size: Size
    canvas: Size
    grids: Mapping[str, Grid]
    embedding_count: int
    placements: tuple[Placement, ...]
    has_more_frames: bool = False


@dataclass(frozen=True)
class TokenizedPrompt:
    token_ids: list[int]
    images: tuple[PlacedImage, ...]  # in the request's order
    embedding_width: int
    # A row is this many vectors side by side. The first is the language model's input, and
    # level n is added to what its layer n, counted from 1, puts out at that position (DeepStack).
    embedding_levels: int = 1

    @property
    def runs(self) -> list[tuple[int, Run]]:
        """Every run in the prompt's order, each with the index of its image."""
        runs = [
            (index, run)
            for index, image in enumerate(self.images)
            for placement in image.placements
            for run in placement.runs
        ]
        return sorted(runs, key=lambda pair: pair[1].offset)

    def position_ids(self) -> npt.NDArray[np.int64]:
        """(3, tokens): each token's time, row and column, which differ only in a position grid."""
        steps = np.ones(len(self.token_ids), np.int64)  # from each token to the next
        within = np.zeros((3, len(steps)), np.int64)
        for _, run in self.runs:
            if grid := run.position_grid:
                end = run.offset + run.length
                steps[run.offset : end], steps[end - 1] = 0, max(grid)
                within[1:, run.offset : end] = np.divmod(np.arange(run.length), grid.columns)
        within += steps.cumsum() - steps
        return within


class Dtype(StrEnum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"

    @property
    def itemsize(self) -> int:
        return 4 if self is Dtype.FLOAT32 else 2


@dataclass(frozen=True)
class EmbeddingHeader:
    """An embedding without its values."""

    sha256: str
    image_size: Size
    dtype: Dtype
    shape: tuple[int, int]
    cache_key: str

    @property
    def byte_count(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    def with_data(self, data: bytes) -> "Embedding":
        return Embedding(self.sha256, self.image_size, self.dtype, self.shape, self.cache_key, data)


@dataclass(frozen=True)
class Embedding(EmbeddingHeader):
    """One image's rows: a row-major matrix of little-endian values."""

    data: bytes = field(repr=False)

    def numpy(self) -> npt.NDArray[np.float32]:
        """The values as float32, which holds each of the three types exactly."""
        if self.dtype is Dtype.BFLOAT16:
            values = (np.frombuffer(self.data, "<u2").astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(self.data, f"<f{self.dtype.itemsize}").astype(np.float32)
        return values.reshape(self.shape)


class CacheResult(StrEnum):
    MISS = "miss"
    MEMORY = "memory"
    REDIS = "redis"
    JOINED = "joined"  # waited for an encode that was already under way


@dataclass(frozen=True)
class ImageReport:
    """What it took to get one image's embedding."""

    sha256: str
    cache: CacheResult
    pieces: int
    pieces_encoded: int
    timings_ms: Timings
    has_more_frames: bool = False


@dataclass(frozen=True)
class PreparedPrompt:
    """All that an engine needs. `embeddings` and `images` follow the order of `prompt.images`."""

    prompt: TokenizedPrompt
    embeddings: tuple[Embedding, ...]
    images: tuple[ImageReport, ...]
    timings_ms: Timings


class FinishReason(StrEnum):
    STOP = "stop"
    LENGTH = "length"


@dataclass(frozen=True)
class TextDelta:
    """A part of an answer. Its text is whole characters, and may lag behind its tokens."""

    text: str
    token_ids: Sequence[int]


@dataclass(frozen=True)
class Summary:
    """How a generation went."""

    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    images: tuple[ImageReport, ...]
    timings_ms: Timings


@dataclass(frozen=True)
class Answer:
    text: str
    token_ids: list[int]
    summary: Summary

    @classmethod
    def join(cls, events: Sequence[TextDelta | Summary]) -> "Answer":
        """Put a whole stream together."""
        deltas = [event for event in events if isinstance(event, TextDelta)]
        (summary,) = (event for event in events if isinstance(event, Summary))
        return cls(
            "".join(delta.text for delta in deltas),
            [token for delta in deltas for token in delta.token_ids],
            summary,
        )
