"""What the cache holds under a key, in any tier."""

from dataclasses import dataclass, field

from mmstitch.errors import MmstitchError
from mmstitch.types.results import EmbeddingHeader
from mmstitch.types.video import VideoInfo


class CorruptEntryError(MmstitchError):
    """What is stored under a key is not a whole entry for that key."""


@dataclass(frozen=True)
class EncodeCost:
    """The work that making an entry took, and so what each hit on it saves."""

    tower_seconds: float
    decode_seconds: float


@dataclass(frozen=True)
class EntryHeader:
    """A cache entry's metadata: everything but its values."""

    embedding: EmbeddingHeader
    has_more_frames: bool = False
    tiles: tuple[str, ...] = ()  # the hashes of its tiles, so that removing it can remove them
    video: VideoInfo | None = None  # for a video: enough to plan it again without its file
    cost: EncodeCost | None = None  # None for a tile, and for an entry of release 0.1


@dataclass(frozen=True)
class Entry:
    """A cached embedding, of one image, video or tile. All share `data`, and none writes it."""

    header: EntryHeader
    data: memoryview = field(repr=False)  # row-major, little-endian values
