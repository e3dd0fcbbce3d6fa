"""What is known of a video before it is decoded: its scan, its plan and its layout."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from mmstitch.types.layout import Grid, Part, Rows, Size

MAX_LISTED_FRAMES = 4096


@dataclass(frozen=True)
class VideoInfo:
    """A video's length, rate and size, from a scan of its packets.

    Frames are numbered from 0 in the order in which a player shows them.
    """

    frame_count: int
    fps: float  # the average, if the rate varies
    duration: float  # in seconds
    size: Size  # as displayed
    rotation: int = 0  # 0, 90, 180 or 270 degrees counterclockwise, from stored to displayed
    # For a list of frames that a client has sampled itself: their numbers. The model sees them all.
    # They ascend, and may repeat. The count, rate and duration are then what the client says of its
    # source, so a number may be past the count.
    listed_frames: tuple[int, ...] = ()

    @property
    def is_sound(self) -> bool:
        """Whether a plan can be made from it. Check one that comes from a peer or from Redis."""
        amounts = (self.frame_count, self.fps, self.duration, *self.size)
        return (
            all(0 < amount < math.inf for amount in amounts)
            and len(self.listed_frames) <= min(self.frame_count, MAX_LISTED_FRAMES)
            and all(0 <= number < 2**32 for number in self.listed_frames)
            and all(earlier <= later for earlier, later in pairwise(self.listed_frames))
            and self.longest_time < math.inf
        )

    @property
    def longest_time(self) -> float:
        """The duration, or more if a frame list's other numbers give more. Limits go by this."""
        if not self.listed_frames:
            return self.duration
        return max(self.duration, self.time_of(max(self.frame_count, self.listed_frames[-1])))

    def time_of(self, frame: int) -> float:
        """A frame's time in seconds, as the models count it: never by its own timestamp."""
        return frame / self.fps


@dataclass(frozen=True)
class VideoPlan:
    """Which frames of a video a model sees, and at what size.

    It is made once, from the scan. The prompt's layout and the decoding both follow it.
    """

    video: VideoInfo
    frames: tuple[int, ...]  # their indices, ascending
    frames_per_piece: int  # how many of them the tower fuses
    canvas: Size  # what each is resized to, once it is upright
    first_resize: Size | None = None  # where the reference reaches the canvas in two resizes

    @property
    def times(self) -> tuple[float, ...]:
        """Each frame's time, in seconds."""
        return tuple(map(self.video.time_of, self.frames))

    @property
    def pieces(self) -> list[tuple[int, ...]]:
        """The frames of each piece. The last frame is repeated to fill the last piece."""
        size = self.frames_per_piece
        frames = self.frames + self.frames[-1:] * (-len(self.frames) % size)
        return [frames[start : start + size] for start in range(0, len(frames), size)]

    @property
    def skips_frames(self) -> bool:
        return len(set(self.frames)) < self.video.frame_count

    @property
    def seconds_per_piece(self) -> float:
        """The mean time between pieces, which Qwen2.5-VL calls `second_per_grid_ts`."""
        sampled_fps = len(self.frames) / self.video.frame_count * self.video.fps
        return self.frames_per_piece / sampled_fps


@dataclass(frozen=True)
class VideoLayout:
    """What stands for a video in the prompt. It follows from the plan alone."""

    plan: VideoPlan
    grids: Mapping[str, Grid]  # of one piece, by the family's own names for them
    parts: tuple[Part, ...]  # what replaces the placeholder, in order
    patches: int  # the tower's tokens over all pieces

    @property
    def size(self) -> Size:
        """A frame as displayed."""
        return self.plan.video.size

    @property
    def pieces(self) -> int:
        """How many frames, or pairs of them, the tower encodes."""
        return len(self.plan.pieces)

    @property
    def embedding_count(self) -> int:
        """How many rows the video's embedding has: those of each piece, in order."""
        return sum(part.count for part in self.parts if isinstance(part, Rows))


@dataclass(frozen=True)
class PlannedVideo:
    """A request's video that has passed the limits: all that the tokenizer needs of it."""

    sha256: str
    plan: VideoPlan
