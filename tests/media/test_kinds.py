"""Telling videos from images, some of which have the same container."""

import pytest

from mmstitch import video_from_frames
from mmstitch.media.kinds import HEAD_BYTES, is_video
from tests.support.clips import clip
from tests.support.pictures import SAMPLES, png


@pytest.mark.parametrize("format", ["mp4", "mov", "matroska"])
def test_a_video_is_one(format):
    assert is_video(clip(2, format)[:HEAD_BYTES])


def test_a_frame_list_is_a_video():
    assert is_video(video_from_frames([png(8, 8)]).data[:HEAD_BYTES])


def test_no_image_is_a_video():
    heads = [path.read_bytes()[:HEAD_BYTES] for path in SAMPLES.rglob("*.*")]
    assert any(head[4:8] == b"ftyp" for head in heads)
    assert not any(map(is_video, heads))
