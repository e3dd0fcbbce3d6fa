"""The order of a video's frames, on packets that our encoders do not write."""

from typing import NamedTuple

import pytest

from mmstitch.errors import InvalidVideoError
from mmstitch.media.video.timeline import Timeline


class Packet(NamedTuple):
    pts: int | None
    is_keyframe: bool = False
    is_discard: bool = False
    is_corrupt: bool = False
    duration: int = 1


def key(pts):
    return Packet(pts, is_keyframe=True)


def test_a_hidden_frame_counts_with_its_neighbour_and_both_are_decoded():
    timeline = Timeline([key(0), Packet(1), Packet(1), Packet(2)])
    assert (len(timeline), timeline.stretches([1])) == (3, [range(3)])


def test_stretches_start_at_keyframes_and_merge_where_they_meet():
    timeline = Timeline(key(pts) if pts % 4 == 0 else Packet(pts) for pts in range(16))
    assert timeline.stretches([1, 3, 5, 13]) == [range(6), range(12, 14)]


def test_a_frame_that_is_shown_before_its_keyframe_needs_the_previous_one():
    timeline = Timeline([key(0), Packet(1), key(3), Packet(2), Packet(4)])
    assert (timeline.stretches([2]), timeline.stretches([4])) == ([range(4)], [range(2, 5)])


@pytest.mark.parametrize(
    ("packets", "message"),
    [
        ([], "no frames"),
        ([Packet(0), Packet(1)], "no frames"),
        ([key(None)], "no timestamps"),
        ([key(0), Packet(1), key(0), Packet(1)], "timestamps repeat"),
        ([key(0), Packet(1, is_corrupt=True)], "cut short"),
    ],
)
def test_packets_in_no_order_are_refused(packets, message):
    with pytest.raises(InvalidVideoError, match=message):
        Timeline(packets)
