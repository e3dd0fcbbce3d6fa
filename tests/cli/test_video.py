"""`mmstitch tokenize --video`, from a file to the reference's IDs."""

import json

import pytest

from mmstitch import Chat, Size
from mmstitch.types.video import VideoInfo
from tests.cli.test_commands import assert_fails_in_one_line
from tests.support.clips import clip
from tests.support.pictures import png, sha256
from tests.support.processes import run
from tests.support.video_reference import VideoReference


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, phone = tmp_path_factory.mktemp("clips"), clip(90, "mov", rotation=90)
    (folder / "phone.mov").write_bytes(phone)
    (folder / "cut.mov").write_bytes(phone[: len(phone) // 2])
    return folder


def test_tokenize_prints_the_references_ids_with_videos_after_images(checkpoint, files):
    model = checkpoint("qwen2_5_vl")
    reference = VideoReference(model, fps=3)
    text = reference.text(Chat.question("What?", 1, 1))
    inputs = reference.inputs(text, [VideoInfo(90, 30, 3, Size(96, 64))], [png(30, 70)])
    flags = ("--video", "phone.mov", "--image", "30x70", "--video-options", "fps=3", "--json")
    printed = json.loads(run("tokenize", "--model", model, *flags, "What?", cwd=files).stdout)
    assert printed["token_ids"] == inputs["input_ids"][0].tolist()

    (image,), (video,) = printed["images"], printed["videos"]
    assert video.keys() == image.keys()
    assert video["sha256"] == sha256((files / "phone.mov").read_bytes())
    assert (video["width"], video["height"]) == (96, 64)
    (rows,) = video["placements"][0]["runs"]
    times = reference.position_ids(inputs)[0, rows["offset"] :][: rows["length"]]
    assert rows["position_times"] == sorted({*(times - times[0]).tolist()})


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("smolvlm", ("--video", "cut.mov"), "cut.mov: the MP4 or MOV file is cut short"),
        ("smolvlm", ("--video-options", "size=1"), "unknown video option 'size'"),
    ],
)
def test_tokenize_names_what_it_refuses(checkpoint, files, name, flags, cause):
    result = run("tokenize", "--model", checkpoint(name), *flags, "What?", cwd=files)
    assert_fails_in_one_line(result, cause)
