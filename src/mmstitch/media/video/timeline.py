"""Which frames a video shows, and which packets each needs. It is arithmetic over packet headers.

A packet's *position* is its place in decoding order. A frame's *index* is its place in display
order, which is the order of the timestamps.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import Protocol

from mmstitch.errors import InvalidVideoError


class PacketHeader(Protocol):
    """What the timeline reads of a packet."""

    @property
    def pts(self) -> int | None:
        """When its frame is shown."""

    @property
    def duration(self) -> int | None: ...

    @property
    def is_keyframe(self) -> bool: ...

    @property
    def is_discard(self) -> bool:
        """An edit list hides its frame, which later ones may still refer to."""

    @property
    def is_corrupt(self) -> bool: ...


class Timeline:
    """The frames of one stream. Raises InvalidVideoError if its packets put them in no order."""

    def __init__(self, packets: Iterable[PacketHeader]) -> None:
        self._positions: dict[int, int] = {}  # by each shown frame's timestamp
        self._keyframes: list[int] = []  # their positions
        self._keyframe_timestamps: list[int] = []
        self.end = 0  # the timestamp at which the last frame ends
        for position, packet in enumerate(packets):
            self._add(position, packet)
        if not self._positions:
            raise InvalidVideoError("the video has no frames")
        self.timestamps = sorted(self._positions)  # by frame index

    def _add(self, position: int, packet: PacketHeader) -> None:
        timestamp = packet.pts
        if packet.is_corrupt:
            raise InvalidVideoError("the file is damaged or cut short")
        if timestamp is None:
            raise InvalidVideoError("its frames have no timestamps")
        if packet.is_keyframe:
            self._keyframes.append(position)
            self._keyframe_timestamps.append(timestamp)
        # A clip that was cut from a longer one may start with frames that refer to what is gone.
        is_decodable = bool(self._keyframes) and timestamp >= self._keyframe_timestamps[0]
        if packet.is_discard or not is_decodable:
            return
        # VP8 gives a hidden frame the timestamp of its neighbour. The two count as one.
        if self._positions.get(timestamp, position - 1) != position - 1:
            raise InvalidVideoError("its timestamps repeat, as when two files are joined")
        end = timestamp + (packet.duration or 0)
        self.end = max(self.end, end) if self._positions else end
        self._positions[timestamp] = position

    def __len__(self) -> int:
        return len(self.timestamps)

    def stretches(self, frames: Sequence[int]) -> list[range]:
        """The positions to decode for these frames: ordered, disjoint, each from a keyframe on."""
        needs = sorted((self._stretch(frame) for frame in frames), key=lambda need: need.start)
        merged: list[range] = []
        for need in needs:
            if merged and need.start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, need.stop))
            else:
                merged.append(need)
        return merged

    def _stretch(self, frame: int) -> range:
        timestamp = self.timestamps[frame]
        position = self._positions[timestamp]
        keyframe = bisect_right(self._keyframes, position) - 1
        # In an open GOP, a frame that is shown before its keyframe refers to the previous GOP too.
        while self._keyframe_timestamps[keyframe] > timestamp:
            keyframe -= 1
        return range(self._keyframes[keyframe], position + 1)
