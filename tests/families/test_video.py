"""Each family's plan and layout for a video, judged by transformers' processor."""

import json
import random

import numpy as np
import pytest
from num2words import num2words

from mmstitch.errors import InvalidRequestError, InvalidVideoError, SetupError
from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.families.video import VIDEO_FAMILIES, load_video_family
from mmstitch.models.families.video.number_words import MAX_NUMBER, in_words
from mmstitch.types.layout import Rows, Size, Text
from mmstitch.types.video import VideoInfo
from tests.support.checkpoints import altered
from tests.support.services import open_model
from tests.support.video_reference import VideoReference

FAMILIES = ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "internvl", "gemma4"]
RATES = [0.5, 1, 7.3, 12, 24000 / 1001, 24, 25, 30000 / 1001, 30, 60, 240]


def video(frames, fps=30, size=(64, 48)):
    return VideoInfo(frames, fps, frames / fps, Size(*size))


def seeded_videos(count):
    choose = random.Random(0)
    for _ in range(count):
        size = [int(4 * 150 ** choose.random()) for _ in range(2)]
        yield video(int(2 * 2500 ** choose.random()), choose.choice(RATES), size)


def family_of(folder, **options):
    as_text = {name: str(value) for name, value in options.items()}
    return load_video_family(Checkpoint.open(str(folder)), as_text)


def spelled(layout, family):
    def spell(part):
        if isinstance(part, Rows):
            return family.row_token * part.count
        return part.text if isinstance(part, Text) else part.spelling

    return "".join(map(spell, layout.parts))


def assert_as_in_reference(family, reference, videos):
    for clip in videos:
        plan = family.geometry.plan(clip)
        layout = family.geometry.layout(plan)
        inputs = reference.inputs(family.placeholders[0], [clip])
        assert [plan.frames] == reference.videos.sampled, clip
        assert list(filter(None, [plan.first_resize, plan.canvas])) == reference.videos.resizes, (
            clip
        )
        text = reference.processor.tokenizer.decode(inputs["input_ids"][0])
        assert spelled(layout, family) == text, clip
        if "video_grid_thw" in inputs:
            grid = [len(plan.pieces), *layout.grids["patches"]]
            assert [grid] == inputs["video_grid_thw"].tolist(), clip
            assert layout.patches == len(inputs["pixel_values_videos"]), clip


@pytest.mark.parametrize("name", FAMILIES)
def test_frames_sizes_and_text_are_the_references(checkpoint, name):
    # The shortest, one whose sampler overshoots, and the two sides of SmolVLM2's margins.
    edges = [video(frames) for frames in (2, 3, 5, 75, 230, 66 * 30, 66 * 30 + 1)]
    folder = checkpoint(name)
    assert_as_in_reference(family_of(folder), VideoReference(folder), [*edges, *seeded_videos(30)])


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("smolvlm", {"fps": 3, "max_frames": 7}, {"fps": 3, "num_frames": 7}),
        ("internvl", {"fps": 0.7, "max_frames": 90}, {"fps": 0.7, "num_frames": 90}),
        (
            "gemma4",
            {"max_frames": 5, "max_soft_tokens": 140},
            {"num_frames": 5, "max_soft_tokens": 140},
        ),
        ("qwen2_vl", {"fps": 0.7, "max_frames": 9}, None),
        ("qwen2_vl", {"min_frames": 11, "max_frames": 20, "max_pixels": 500}, None),
        ("qwen3_vl", {"fps": 5, "min_frames": 2, "max_frames": 9}, None),
        (
            "qwen3_vl",
            {"min_pixels": 5000, "max_pixels": 9000, "max_frames": 20},
            {"size": {"shortest_edge": 5000, "longest_edge": 9000}, "max_frames": 20},
        ),
    ],
)
def test_options_mean_what_the_references_do(checkpoint, name, ours, theirs):
    folder = checkpoint(name)
    reference = VideoReference(folder, **(theirs or ours))
    assert_as_in_reference(family_of(folder, **ours), reference, seeded_videos(12))


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_time_positions_are_the_references(checkpoint, name):
    family, reference = family_of(checkpoint(name)), VideoReference(checkpoint(name))
    for clip in seeded_videos(30):
        plan = family.geometry.plan(clip)
        (rows,) = family.geometry.layout(plan).parts
        inputs = reference.inputs(family.placeholders[0], [clip])
        times = np.repeat(rows.position_times, rows.position_grid.area)
        np.testing.assert_array_equal(times, reference.position_ids(inputs)[0], str(clip))
        if name == "qwen2_5_vl":
            assert np.float32(plan.seconds_per_piece) == inputs["second_per_grid_ts"].item()


def test_smolvlms_settings_are_read_from_where_the_released_checkpoints_have_them(
    checkpoint, tmp_path
):
    folder = altered(checkpoint("smolvlm"), tmp_path / "old", without=["video_*"])
    settings = json.loads((folder / "processor_config.json").read_text())
    sampling = {"fps": 2, "max_frames": 5, "video_size": {"longest_edge": 32}}
    images = settings.pop("image_processor") | {"video_sampling": sampling}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    assert_as_in_reference(family_of(folder), VideoReference(folder), seeded_videos(8))


def test_numbers_are_spelled_as_the_reference_spells_them():
    numbers = range(MAX_NUMBER + 1)
    assert list(map(in_words, numbers)) == list(map(num2words, numbers))


def test_smolvlm_takes_a_single_frame(checkpoint):
    folder = checkpoint("smolvlm")
    assert_as_in_reference(family_of(folder), VideoReference(folder), [video(1)])


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    ("clip", "message"), [(video(1), "it has one frame"), (video(9, size=(2010, 10)), "too thin")]
)
def test_what_qwens_reference_refuses_is_a_client_error(checkpoint, name, clip, message):
    family = family_of(checkpoint(name))
    with pytest.raises((ValueError, ZeroDivisionError)):
        VideoReference(checkpoint(name)).inputs(family.placeholders[0], [clip])
    with pytest.raises(InvalidVideoError, match=message):
        family.geometry.plan(clip)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("smolvlm", {"max_pixels": 9}, "unknown video option 'max_pixels'; .* fps, max_frames"),
        ("smolvlm", {"max_frames": 1000}, "video option: max_frames"),
        ("internvl", {"fps": "nan"}, "video option: fps"),
        ("gemma4", {"max_soft_tokens": 71}, "video option: max_soft_tokens"),
        ("gemma4", {"max_soft_tokens": 280}, "position_embedding_size is 420"),
        ("qwen2_vl", {"fps": "nan"}, "video option: fps"),
        ("qwen2_vl", {"max_frames": 1}, "video option: max_frames"),
        ("qwen3_vl", {"max_pixels": 1}, r"min_pixels \(\d+\) is over max_pixels \(1\)"),
    ],
)
def test_a_bad_option_is_refused_by_name(checkpoint, name, options, message):
    with pytest.raises(SetupError, match=message):
        family_of(checkpoint(name), **options)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("qwen3_vl", {"cap_pixels_per_frame": True}),
        ("qwen3_vl", {"patch_size": 16}),
        ("gemma4", {"patch_size": 16}),
    ],
)
def test_video_settings_that_we_cannot_follow_stop_only_video(checkpoint, tmp_path, name, setting):
    source = checkpoint(name)
    folder = altered(
        source, tmp_path / "other", video_preprocessor_config=lambda values: values.update(setting)
    )
    assert open_model(folder).identity == open_model(source).identity
    with pytest.raises(
        SetupError, match=rf"^video_preprocessor_config\.json: {next(iter(setting))}"
    ):
        family_of(folder)


BUDGET = {"min_pixels": 300, "max_pixels": 900}
NULL_EDGES = {"shortest_edge": None, "longest_edge": None}


def with_video_settings(source, folder, settings):
    altered(source, folder, without=["*.safetensors"])
    saved = Checkpoint.open(str(source)).video_config
    without_budget = {key: value for key, value in saved.items() if key not in BUDGET}
    (folder / "video_preprocessor_config.json").write_text(json.dumps(without_budget | settings))
    return folder


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2_vl", {"size": NULL_EDGES, **BUDGET}),
        ("qwen2_vl", {"size": BUDGET, **BUDGET}),
        ("qwen3_vl", {"size": {"shortest_edge": 5000, "longest_edge": 9000}, **BUDGET}),
    ],
)
def test_a_qwen_size_that_transformers_loads_gives_its_frames(checkpoint, tmp_path, name, settings):
    folder = with_video_settings(checkpoint(name), tmp_path / "m", settings)
    clips = [video(4, size=(300, 200)), video(4, size=(9, 9))]
    assert_as_in_reference(family_of(folder), VideoReference(folder), clips)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2_vl", {"size": BUDGET}),
        ("qwen2_vl", {"size": {"shortest_edge": 300}}),
        ("qwen2_vl", {"size": 64}),
        ("qwen3_vl", {"size": BUDGET, **BUDGET}),
        ("qwen3_vl", {"size": NULL_EDGES, **BUDGET}),
        ("qwen3_vl", {"size": {"shortest_edge": 300}}),
    ],
)
def test_a_qwen_size_that_transformers_refuses_is_refused(checkpoint, tmp_path, name, settings):
    folder = with_video_settings(checkpoint(name), tmp_path / "m", settings)
    with pytest.raises(ValueError, match="size"):
        VideoReference(folder).inputs("<|video_pad|>", [video(4)])
    with pytest.raises(SetupError, match=r"^video_preprocessor_config\.json: size"):
        family_of(folder)


def test_a_model_without_video_refuses_it_and_lists_those_with_it(tiny):
    with pytest.raises(InvalidRequestError, match=f"'idefics3'; .* {', '.join(VIDEO_FAMILIES)}"):
        family_of(tiny)
