"""The container for a client's own frames, and its worker."""

import struct
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from mmstitch import Size, VideoInfo, video_from_frames
from mmstitch.errors import InvalidVideoError, LimitExceededError
from mmstitch.media.workers import video_jobs
from mmstitch.runtime.video_inspector import inspect_video_file
from mmstitch.settings import Limits, VideoLimits
from tests.support.pictures import as_file, opened, picture, png

A, B = png(12, 8, seed=1), png(12, 8, seed=2)
# As docs/cache.md describes it. Hashes of such files are stored, so it can never change.
BY_HAND = b"".join(
    [
        b"MMFRAME1" + struct.pack("<ddII", 25, 4, 100, 2),
        struct.pack("<II", 7, len(A)) + A,
        struct.pack("<II", 50, len(B)) + B,
    ]
)
INFO = VideoInfo(100, 25, 4, Size(12, 8), listed_frames=(7, 50))


def test_the_file_is_as_documented(tmp_path):
    (path := tmp_path / "b.png").write_bytes(B)
    video = video_from_frames([A, path], fps=25, frames_indices=[7, 50], total_num_frames=100)
    assert video.data == BY_HAND
    assert video_jobs.scan(BY_HAND, 2) == INFO


def test_frames_of_any_format_are_decoded_as_displayed_without_pyav(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned = as_file(picture(8, 12), "JPEG", exif=exif)
    images = [A, turned, turned, as_file(picture(12, 8), "WEBP"), as_file(opened(B).convert("L"))]
    numbers = [0, 4, 4, 5, 90]
    file = video_from_frames(images, frames_indices=numbers).data
    with video_jobs.decode(file, video_jobs.scan(file, 2), numbers, 5) as frames:
        for frame, image in zip(frames, images, strict=True):
            expected = ImageOps.exif_transpose(opened(image)).convert("RGB")
            np.testing.assert_array_equal(frame, expected)


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ({"frames_indices": [1, 2, 3]}, "frames_indices has 3 number"),
        ({"frames_indices": [2, 1]}, "frames_indices must ascend"),
        ({"frames_indices": [1, 1]}, "frames_indices gives 1 to two different frames"),
        ({"frames_indices": [-1, 1]}, "frames_indices must be from 0"),
        ({"total_num_frames": 2**32}, "total_num_frames must be from 0"),
        ({"total_num_frames": 1}, "total_num_frames is 1"),
        ({"fps": 0}, "fps must be"),
        ({"fps": 1e-320, "duration": 1}, "fps must be"),
        ({"duration": float("nan")}, "duration must be"),
    ],
)
def test_a_description_that_does_not_fit_is_refused_by_name(description, cause):
    with pytest.raises(InvalidVideoError, match=cause):
        video_from_frames([A, B], **description)


def test_a_list_has_from_one_to_4096_frames():
    assert video_from_frames([A] * 4096).data
    with pytest.raises(LimitExceededError, match="4096 frames"):
        video_from_frames([A] * 4097)
    with pytest.raises(InvalidVideoError, match="empty"):
        video_from_frames([])


def test_a_file_of_any_other_length_is_refused():
    for file in [*(BY_HAND[:end] for end in range(8, len(BY_HAND))), BY_HAND + b"\0"]:
        with pytest.raises(InvalidVideoError, match="damaged or cut short"):
            video_jobs.scan(file, 2)


@pytest.mark.parametrize("limit", ["max_image_bytes", "max_image_pixels", "max_image_side"])
def test_each_frame_is_held_to_the_limits_on_an_image(limit):
    with pytest.raises(LimitExceededError, match=f"frame 1 .*--{limit.replace('_', '-')}"):
        inspect_video_file(BY_HAND, Limits(**{limit: 11}), VideoLimits())


@pytest.mark.parametrize(
    "fault",
    [
        {"listed_frames": (50, 7)},
        {"listed_frames": (-1, 7)},
        {"listed_frames": (7, 10**400)},
        {"frame_count": 1},
        {"frame_count": 5000, "listed_frames": tuple(range(4097))},
        {"fps": 1e-320},
    ],
)
def test_listed_frames_from_a_peer_are_checked(fault):
    assert INFO.is_sound
    assert not replace(INFO, **fault).is_sound
