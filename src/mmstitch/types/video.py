"""What is known of a video before it is decoded."""

from dataclasses import dataclass

from mmstitch.types.layout import Size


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

    def time_of(self, frame: int) -> float:
        """A frame's time in seconds, as the models count it: never by its own timestamp."""
        return frame / self.fps
