"""Videos are read in workers of their own, a frame at a time, under the same limits as images."""

import sys
from dataclasses import replace

import numpy as np
import psutil
import pytest

from mmstitch.errors import InvalidVideoError, LimitExceededError, UnsupportedError
from mmstitch.media.workers import jobs, pool, video_jobs
from tests.support.clips import clip, index_shown, played
from tests.support.pictures import png

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's limits and /proc")


@pytest.fixture(scope="module")
def file():
    pool.close_idle()  # those of earlier tests
    yield clip(format="mov", rotation=90)
    pool.close_idle()


@pytest.fixture(scope="module")
def video(file):
    return video_jobs.scan(file, 2)


def workers(medium):
    alive = (child for child in psutil.Process().children() if child.status() != "zombie")
    return [
        child for child in alive if {"mmstitch.media.workers.child", medium} <= {*child.cmdline()}
    ]


def indices_shown(file, video, indices, cpu_seconds=5):
    with video_jobs.decode(file, video, indices, cpu_seconds) as frames:
        return [index_shown(frame) for frame in frames]


def test_a_worker_gives_upright_frames_and_is_used_again(file, video):
    before, whole, indices = workers("video"), played(file), [0, 1, 2, 31, 59, 59]
    with video_jobs.decode(file, video, indices, 5) as frames:
        for index, frame in zip(indices, frames, strict=True):
            np.testing.assert_array_equal(frame, whole[index])
    assert workers("video") == before != []


def test_a_bad_file_is_a_client_error_that_costs_no_worker(file, video):
    before = workers("video")
    with pytest.raises(InvalidVideoError, match="the MP4 or MOV file is cut short"):
        video_jobs.scan(file[:2000], 2)
    with pytest.raises(InvalidVideoError, match="it has 60 frames, not 61"):
        indices_shown(file, replace(video, frame_count=61), [0])
    assert workers("video") == before


@pytest.mark.parametrize("indices", [[3, 2], [-1], [60]])
def test_frames_out_of_order_or_range_are_refused(file, video, indices):
    with pytest.raises(InvalidVideoError, match="must ascend within its 60"):
        indices_shown(file, video, indices)


def test_after_one_crash_each_frame_still_comes_once_and_two_are_the_files_fault(file, video):
    def shown(crash_at):
        with video_jobs.decode(file, video, [0, 10, 20, 30], 5) as frames:
            for frame in frames:
                yield (index := index_shown(frame))
                if index in crash_at:
                    (worker,) = workers("video")
                    worker.kill()

    assert list(shown(crash_at=[10])) == [0, 10, 20, 30]
    with pytest.raises(InvalidVideoError, match="decoding it crashed two worker processes"):
        list(shown(crash_at=[0, 10]))


def test_a_caller_that_stops_early_leaves_no_frame_for_the_next(file, video):
    with video_jobs.decode(file, video, [1, 2, 3], 5) as frames:
        next(frames)
    assert workers("video") == []
    assert indices_shown(file, video, [7]) == [7]


@on_linux
def test_frames_that_together_pass_the_limit_on_memory_fit_one_at_a_time(monkeypatch):
    file = clip(400, size=(96, 64), scale=6, encoder={"preset": "ultrafast"})
    video = video_jobs.scan(file, 2)
    monkeypatch.setattr(video_jobs, "memory_for", lambda _: 48 * 2**20)
    assert 400 * 3 * video.size.pixels > 2 * (48 * 2**20 + 160 * video.size.pixels)
    assert indices_shown(file, video, range(400)) == list(range(400))


@on_linux
def test_a_worker_gives_back_the_memory_of_large_frames_and_stays():
    file = clip(8, scale=24, encoder={"preset": "ultrafast"})
    video = video_jobs.scan(file, 2)
    before = workers("video")
    assert indices_shown(file, video, [3, 7]) == [3, 7]
    assert workers("video") == before != []


@on_linux
def test_a_decode_past_its_memory_is_refused(monkeypatch):
    file = clip(2, scale=30, encoder={"preset": "ultrafast"})
    video = video_jobs.scan(file, 2)
    monkeypatch.setattr(video_jobs, "memory_for", lambda _: 0)
    monkeypatch.setattr(video_jobs, "_DECODE_BYTES_PER_PIXEL", 1)
    with pytest.raises(LimitExceededError, match="decoding it takes over 5 MiB of memory"):
        indices_shown(file, video, [1])


def test_a_decode_past_its_cpu_time_is_refused_by_the_flags_name():
    file = clip(600, encoder={"preset": "ultrafast"})
    video = video_jobs.scan(file, 2)
    with pytest.raises(LimitExceededError, match=r"CPU time \(--max-decode-seconds\)"):
        indices_shown(file, video, range(600), cpu_seconds=0.01)


@on_linux
def test_an_image_worker_does_not_load_ffmpeg(file):
    video_jobs.scan(file, 2)
    jobs.read_header(png(8, 8), 2)

    def has_ffmpeg(worker):
        return any("libavcodec" in region.path for region in worker.memory_maps())

    assert {*map(has_ffmpeg, workers("video"))} == {True}
    assert {*map(has_ffmpeg, workers("image"))} == {False}


def test_without_pyav_the_error_names_the_extra(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UnsupportedError, match=r"install mmstitch\[video\]"):
        video_jobs.scan(file, 2)
