"""The scan and the decoder, on each kind of file. test_video_workers.py runs them in workers."""

import random
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest

from mmstitch.errors import InvalidVideoError
from mmstitch.media.video import decode as decoding
from mmstitch.media.video import demuxer
from mmstitch.media.video.decode import decode
from mmstitch.media.video.frames import upright
from mmstitch.media.video.scan import scan
from tests.support import clips
from tests.support.clip_kinds import KINDS, OPEN_GOP, file_of
from tests.support.clips import clip, index_shown, played
from tests.support.pictures import png


def decoded(file, frames):
    video = scan(file)
    return {index: upright(pixels, video) for index, pixels in decode(file, video, frames)}


@pytest.mark.parametrize("kind", KINDS)
def test_the_scan_finds_what_was_written(kind):
    _, shown, seconds = KINDS[kind]
    video = scan(file_of(kind))
    assert (video.frame_count, video.size) == (len(shown), (96, 64))
    assert video.duration == pytest.approx(seconds, abs=1e-3)
    assert video.fps == pytest.approx(len(shown) / seconds, rel=1e-3)


@pytest.mark.parametrize(
    ("written", "fps", "duration"),
    [
        ((69, "mp4", 25), 25, 2.76),
        ((55, "mp4", Fraction(24000, 1001)), 23.976024, 2.293958),
        ((13, "matroska", 30), 30.023095, 0.433),  # its timestamps are whole milliseconds
    ],
)
def test_rate_and_duration_are_those_recorded_from_torchcodec(written, fps, duration):
    frames, format, rate = written
    video = scan(clip(frames, format, fps=rate))
    assert (video.fps, video.duration) == (fps, duration)


@pytest.mark.parametrize("kind", KINDS)
def test_any_choice_of_frames_has_the_pixels_of_a_whole_decode(kind):
    file, shown = file_of(kind), KINDS[kind][1]
    every, whole = range(len(shown)), played(file)
    choose = random.Random(kind)
    choices = [sorted(choose.sample(every, min(count, len(every)))) for count in (1, 2, 3, 5, 9)]
    for frames in [every, every[-1:], every[11::24], *choices]:
        found = decoded(file, frames)
        assert [index_shown(pixels) for pixels in found.values()] == [shown[i] for i in frames]
        assert all(np.array_equal(found[index], whole[index]) for index in frames)


@pytest.mark.parametrize("kind", ["index last", "edit list", "open GOP", "HEVC", "live WebM"])
def test_a_frame_costs_at_most_two_gops_of_decoding(kind, monkeypatch):
    seen, pick = [], decoding._pick

    def counting(frames, *rest):
        return pick((seen.append(frame) or frame for frame in frames), *rest)

    monkeypatch.setattr(decoding, "_pick", counting)
    for index in range(30, 45):
        seen.clear()
        decoded(file_of(kind), [index])
        assert 1 <= len(seen) <= 24, index


def test_frames_that_nothing_refers_to_are_skipped():
    file = bytearray(file_of("one keyframe"))
    # In decoding order, a group of four is P, B, b, b. Nothing refers to the last two.
    for span in clips.packet_spans(file)[3::4]:
        file[span.start + 5 : span.stop] = b"\xff" * (span.stop - span.start - 5)
    assert np.array_equal(decoded(bytes(file), [56])[56], played(file_of("one keyframe"))[56])
    with pytest.raises(InvalidVideoError, match="damaged"):
        decoded(bytes(file), range(60))


def test_a_cut_in_an_open_gop_starts_at_its_first_whole_frame():
    def from_second_keyframe(packets):
        return packets[[i for i, packet in enumerate(packets) if packet.is_keyframe][1] :]

    source = clip(gop=10, encoder=OPEN_GOP)
    file = clips.remuxed(source, "matroska", from_second_keyframe)
    assert scan(file).frame_count == len(played(file)) == 50
    assert index_shown(decoded(file, [0])[0]) == 10


@pytest.mark.parametrize("kind", ["index last", "index first", "fragments", "VP9", "live WebM"])
def test_a_truncated_file_is_refused(kind):
    file = file_of(kind)
    for tenths in range(1, 10):
        with pytest.raises(InvalidVideoError, match="cut short"):
            scan(file[: len(file) * tenths // 10])


def test_a_file_that_is_cut_between_two_packets_is_refused():
    file = file_of("index first")
    with pytest.raises(InvalidVideoError, match="the MP4 or MOV file is cut short"):
        scan(file[: clips.packet_spans(file)[30].start])


def test_damage_spoils_only_the_frames_that_depend_on_it():
    file = bytearray(file_of("index last"))
    span = clips.packet_spans(file)[13]  # the first after the second keyframe
    file[span.start + 20 : span.stop] = bytes(span.stop - span.start - 20)
    assert [index_shown(pixels) for pixels in decoded(bytes(file), [5, 30]).values()] == [5, 30]
    with pytest.raises(InvalidVideoError, match="damaged"):
        decoded(bytes(file), [20])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b"", "the file is empty"),
        (lambda: png(8, 8), "not an MP4, MOV, WebM or MKV file"),
        (lambda: clip(3, "h264"), "not an MP4"),
        (lambda: clip(3, "mpegts"), "not an MP4"),
        (clips.sound, "no video stream"),
        (lambda: clip(3, "matroska", "ffv1"), "its codec is ffv1; supported: H.264, HEVC"),
    ],
)
def test_what_is_no_supported_video_is_refused_with_the_cause(make, message):
    with pytest.raises(InvalidVideoError, match=message):
        scan(make())


@pytest.mark.parametrize(
    "playlist", ["ffconcat version 1.0\nfile {}\n", "#EXTM3U\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"]
)
def test_a_playlist_is_not_followed(playlist, tmp_path):
    (named := tmp_path / "clip.mp4").write_bytes(file_of("index last"))
    with pytest.raises(InvalidVideoError, match="not an MP4"):
        scan(playlist.format(named).encode())


def test_a_file_that_a_movie_names_is_not_opened(tmp_path):
    (media := tmp_path / "media.mov").write_bytes(clip(3, "mov"))
    (movie := tmp_path / "movie.mov").write_bytes(clips.referring_to(media.read_bytes(), media))
    with av.open(movie, options={"enable_drefs": "1", "use_absolute_path": "1"}) as trusting:
        assert len(list(trusting.decode(video=0))) == 3
    with pytest.raises(InvalidVideoError, match="no frames"):
        scan(movie.read_bytes())


def test_frames_past_the_largest_size_are_refused(monkeypatch):
    monkeypatch.setattr(demuxer, "MAX_FRAME_PIXELS", 96 * 64 - 1)
    with pytest.raises(InvalidVideoError, match="its frames are 96x64, which is larger"):
        scan(file_of("index last"))


def test_a_size_that_changes_is_refused_at_the_frame():
    def join(packets):
        for packet in (later := clips.packets(clip(6, "webm", "libvpx", size=(48, 32)))):
            packet.pts = packet.dts = packet.pts + 200
        return packets + later

    file = clips.remuxed(clip(6, "webm", "libvpx"), "webm", join)
    with pytest.raises(InvalidVideoError, match="frame 8 is 48x32, not 96x64"):
        decoded(file, [0, 8])


def test_another_files_scan_is_refused():
    file = file_of("index last")
    with pytest.raises(InvalidVideoError, match="it has 60 frames, not 59"):
        next(decode(file, replace(scan(file), frame_count=59), [0]))


@pytest.mark.parametrize("kind", ["index last", "fragments", "HEVC", "live WebM"])
def test_a_file_with_wrong_bytes_gives_all_its_frames_or_a_client_error(kind):
    choose, refusals = random.Random(kind), 0
    for _ in range(25):
        file = bytearray(file_of(kind))
        for _ in range(6):
            file[choose.randint(-900, 900)] = choose.randrange(256)  # the headers are at the ends
        try:
            frames = range(0, scan(bytes(file)).frame_count, 20)
            assert list(decoded(bytes(file), frames)) == list(frames)
        except (InvalidVideoError, MemoryError):  # a worker reports both as the file's fault
            refusals += 1
    assert refusals
