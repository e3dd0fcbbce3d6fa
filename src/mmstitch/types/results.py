"""What a caller gets back: token IDs with placements, embeddings, and answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt

from mmstitch.errors import IncompatibleError, MmstitchError
from mmstitch.types.enums import ReplyEnum
from mmstitch.types.layout import Grid, RowRole, Size
from mmstitch.types.video import VideoPlan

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
    # For a video whose rows repeat the position grid: each repeat's offset on M-RoPE's time axis.
    position_times: tuple[int, ...] = ()


@dataclass(frozen=True)
class Placement:
    """One occurrence of an image in a prompt. Positions outside its runs are ordinary tokens."""

    offset: int
    length: int
    runs: tuple[Run, ...]


@dataclass(frozen=True)
class PlacedImage:
    """One image or video of a request: its geometry, and each place where it is in the prompt."""

    sha256: str | None  # None for an image given by size alone
    size: Size  # as displayed
    canvas: Size  # what it is resized or padded to
    grids: Mapping[str, Grid]
    embedding_count: int  # the rows of its embedding
    placements: tuple[Placement, ...]
    has_more_frames: bool = False  # the file is animated or has pages; only the first is used
    plan: VideoPlan | None = None  # for a video: the frames that its rows show


@dataclass(frozen=True)
class TokenizedPrompt:
    """A prompt's token IDs with every placeholder expanded, and where each image's rows go."""

    token_ids: list[int]
    images: tuple[PlacedImage, ...]  # in the request's order
    embedding_width: int
    # A row is this many vectors side by side. The first is the language model's input, and
    # level n is added to what its layer n, counted from 1, puts out at that position (DeepStack).
    embedding_levels: int = 1
    # A video's canvas and grids are one frame's. It has more frames if not all are sampled.
    videos: tuple[PlacedImage, ...] = ()

    @property
    def media(self) -> tuple[PlacedImage, ...]:
        """The images, and then the videos."""
        return self.images + self.videos

    @property
    def runs(self) -> list[tuple[int, Run]]:
        """All runs in the prompt's order, each with the index of its image or video in `media`."""
        runs: list[tuple[int, Run]] = []
        for index, placed in enumerate(self.media):
            for placement in placed.placements:
                runs += [(index, run) for run in placement.runs]
        return sorted(runs, key=lambda pair: pair[1].offset)

    def position_ids(self) -> npt.NDArray[np.int64]:
        """(3, tokens): each token's time, row and column, which differ only in a position grid."""
        steps = np.ones(len(self.token_ids), np.int64)  # from each token to the next
        positions = np.zeros((3, len(steps)), np.int64)
        for _, run in self.runs:
            if grid := run.position_grid:
                # A grid's tokens share one start, and the next token follows its longest axis.
                times = run.position_times or (0,)
                axes = np.meshgrid(times, range(grid.rows), range(grid.columns), indexing="ij")
                end = run.offset + run.length
                positions[:, run.offset : end] = np.reshape(axes, (3, run.length))
                steps[run.offset : end] = 0
                steps[end - 1] = max(*grid, times[-1] + 1)
        positions += steps.cumsum() - steps
        return positions


@dataclass(frozen=True)
class DecodedTokens:
    """The text of some token IDs, with its special tokens."""

    text: str
    tokens: list[str]  # each as the vocabulary spells it


class Dtype(ReplyEnum):
    """The number type of an embedding's values."""

    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"

    @property
    def itemsize(self) -> int:
        """The bytes in one value."""
        self.require_known()
        return 4 if self is Dtype.FLOAT32 else 2

    def require_known(self) -> None:
        """Raise IncompatibleError for UNKNOWN, whose values cannot be read."""
        if self is Dtype.UNKNOWN:
            raise IncompatibleError(
                "the encoder's dtype is unknown to this release of mmstitch; "
                "upgrade it, or give the encoder another --dtype"
            )


@dataclass(frozen=True)
class EmbeddingHeader:
    """An embedding without its values."""

    sha256: str
    image_size: Size
    dtype: Dtype
    shape: tuple[int, int]  # (rows, width)
    cache_key: str

    @property
    def byte_count(self) -> int:
        return self.shape[0] * self.shape[1] * self.dtype.itemsize

    def with_data(self, data: bytes) -> "Embedding":
        return Embedding(
            sha256=self.sha256,
            image_size=self.image_size,
            dtype=self.dtype,
            shape=self.shape,
            cache_key=self.cache_key,
            data=data,
        )


@dataclass(frozen=True)
class Embedding(EmbeddingHeader):
    """One image's rows: a row-major matrix of little-endian values."""

    data: bytes = field(repr=False)

    def numpy(self) -> npt.NDArray[np.float32]:
        """The values as float32, which holds each of the three types exactly."""
        if self.dtype is Dtype.BFLOAT16:
            # numpy has no bfloat16, which is the upper half of a float32.
            bits = np.frombuffer(self.data, "<u2").astype(np.uint32) << 16
            values = bits.view(np.float32)
        else:
            values = np.frombuffer(self.data, f"<f{self.dtype.itemsize}").astype(np.float32)
        return values.reshape(self.shape)


class CacheResult(ReplyEnum):
    """Where an image's embedding came from: a cache tier, or the vision tower after a miss."""

    MISS = "miss"
    MEMORY = "memory"
    REDIS = "redis"
    JOINED = "joined"  # waited for an encode that was already under way


class CacheTier(ReplyEnum):
    """Where an embedding came from, the store included. Old clients know only CacheResult."""

    MISS = "miss"
    MEMORY = "memory"
    REDIS = "redis"
    STORE = "store"
    JOINED = "joined"

    @property
    def cache_result(self) -> CacheResult:
        """A released enum cannot gain a value, so the store counts as Redis there."""
        return CacheResult.REDIS if self is CacheTier.STORE else CacheResult(self)

    @classmethod
    def named(cls, name: str) -> "CacheTier":
        return next((tier for tier in cls if tier == name), cls.UNKNOWN)


@dataclass(frozen=True)
class ImageReport:
    """What it took to get the embedding of one image or video."""

    sha256: str
    cache: CacheResult
    pieces: int  # an image's tiles or views; a video's frames, or pairs of them
    pieces_encoded: int  # those that the tower ran on for this request
    timings_ms: Timings
    has_more_frames: bool = False
    tier: CacheTier = CacheTier.UNKNOWN


WarmResult = ImageReport | MmstitchError  # for one image of a batch


@dataclass(frozen=True)
class PreparedPrompt:
    """A tokenized prompt with its embeddings: all that an inference engine needs.

    `embeddings` follows `prompt.media`. The reports follow `prompt.images` and `prompt.videos`.
    """

    prompt: TokenizedPrompt
    embeddings: tuple[Embedding, ...]
    images: tuple[ImageReport, ...]
    timings_ms: Timings
    videos: tuple[ImageReport, ...] = ()


class FinishReason(ReplyEnum):
    """Why a generation ended."""

    STOP = "stop"  # the model ended its answer, or wrote a stop string
    LENGTH = "length"  # it reached max_tokens, or the end of the context


@dataclass(frozen=True)
class TextDelta:
    """A part of an answer. Its text is whole characters, and may lag behind its tokens."""

    text: str
    token_ids: Sequence[int]


@dataclass(frozen=True)
class Summary:
    """The last event of a generation: why it ended, its token counts and its timings."""

    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    images: tuple[ImageReport, ...]
    timings_ms: Timings
    videos: tuple[ImageReport, ...] = ()


@dataclass(frozen=True)
class Answer:
    """A whole generation: its text, its tokens and its summary."""

    text: str
    token_ids: list[int]
    summary: Summary

    @classmethod
    def join(cls, events: Sequence[TextDelta | Summary]) -> "Answer":
        """Put a whole stream together."""
        deltas = [event for event in events if isinstance(event, TextDelta)]
        (summary,) = (event for event in events if isinstance(event, Summary))
        text = "".join(delta.text for delta in deltas)
        token_ids = [token for delta in deltas for token in delta.token_ids]
        return cls(text, token_ids, summary)
