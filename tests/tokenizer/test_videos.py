"""Prompts with videos, and with images beside them, judged by transformers' processor."""

import random
from functools import cache

import numpy as np
import pytest

from mmstitch import Chat, Image, ImagePart, Message, RawText, Size, TokenIds, video_from_frames
from mmstitch.errors import InvalidRequestError, InvalidVideoError, LimitExceededError
from mmstitch.media.intake import inspect
from mmstitch.media.video.scan import scan
from mmstitch.models.families.video import load_video_family
from mmstitch.models.video_variants import VideoVariant
from mmstitch.runtime.video_inspector import inspect_video_file
from mmstitch.runtime.video_planner import lay_out_video
from mmstitch.settings import Limits, VideoLimits
from mmstitch.types.prompt import VideoPart
from mmstitch.types.video import PlannedVideo, VideoInfo
from tests.support.clip_kinds import KINDS, file_of
from tests.support.clips import clip
from tests.support.pictures import png
from tests.support.services import Tokenizing, open_model
from tests.support.video_reference import Sampled, VideoReference

QWEN = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
IMAGE = png(40, 30)
SHORT = VideoInfo(75, 30, 2.5, Size(64, 48))
LONG = VideoInfo(331, 25, 13.24, Size(20, 30))  # its time axis outruns its rows and columns
MIXED = Chat(
    [
        Message("system", "Be brief."),
        Message("user", [VideoPart(1), "What is this?\n", ImagePart(0)]),
        Message("assistant", "A house."),
        Message("user", [ImagePart(0), "And ", VideoPart(0), VideoPart(1), "\nnow?"]),
    ]
)
reference_of = cache(VideoReference)
scan_once = cache(scan)


@cache
def tokenizer_of(folder):
    return Tokenizing(folder).tokenizer, load_video_family(open_model(folder).checkpoint, {})


def tokenize(folder, prompt, videos, images=()):
    tokenizer, family = tokenizer_of(folder)
    planned = [PlannedVideo("0" * 64, family.geometry.plan(video)) for video in videos]
    inspected = [inspect(Image(image), Limits()) for image in images]
    return tokenizer.tokenize(prompt, inspected, videos=planned)


@pytest.mark.parametrize("name", ["smolvlm", *QWEN, "gemma4"])
def test_a_chat_with_videos_and_images_has_the_references_ids_and_positions(checkpoint, name):
    folder = checkpoint(name)
    reference = reference_of(folder)
    inputs = reference.inputs(reference.text(MIXED), [LONG, SHORT, LONG], [IMAGE, IMAGE])
    result = tokenize(folder, MIXED, [SHORT, LONG], [IMAGE])
    assert result.token_ids == inputs["input_ids"][0].tolist()
    if name in QWEN:
        np.testing.assert_array_equal(result.position_ids(), reference.position_ids(inputs))

    assert [len(video.placements) for video in result.videos] == [1, 2]
    token = getattr(reference.config, "video_token_id", reference.config.image_token_id)
    for video in result.videos:
        for placement in video.placements:
            ids = [result.token_ids[run.offset :][: run.length] for run in placement.runs]
            assert np.concatenate(ids).tolist() == [token] * video.embedding_count


def test_internvls_videos_and_images_share_one_token(checkpoint):
    """Its reference joins all their pixels, so it needs real videos of one length."""
    folder, file = checkpoint("internvl"), clip(11)
    reference = reference_of(folder)
    inputs = reference.inputs(reference.text(MIXED), [file] * 3, [IMAGE, IMAGE])
    result = tokenize(folder, MIXED, [scan_once(file)] * 2, [IMAGE])
    assert result.token_ids == inputs["input_ids"][0].tolist()


@pytest.mark.parametrize("name", ["smolvlm", *QWEN])
def test_each_kind_of_file_has_the_references_ids(checkpoint, name):
    """The reference is told what was written, and we scan the file."""
    folder, chat = checkpoint(name), Chat.question("What?", 0, 1)
    reference = reference_of(folder)
    text = reference.text(chat)
    for kind, (_, shown, seconds) in KINDS.items():
        scanned = scan_once(file_of(kind))
        if len(shown) == 1 and name in QWEN:
            with pytest.raises(InvalidVideoError, match="it has one frame"):
                tokenize(folder, chat, [scanned])
            continue
        written = VideoInfo(len(shown), len(shown) / seconds, seconds, Size(96, 64))
        expected = reference.inputs(text, [written])["input_ids"][0].tolist()
        assert tokenize(folder, chat, [scanned]).token_ids == expected, kind


@pytest.mark.parametrize("name", ["smolvlm", *QWEN, "internvl"])
def test_a_frame_list_has_the_references_ids_and_positions(checkpoint, name):
    folder, chat = checkpoint(name), Chat.question("What?", 0, 1)
    reference = reference_of(folder)
    choose = random.Random(name)
    for count in (2, 3, 4, 7, 12, 70):  # the last is past SmolVLM2's max_frames
        sampled = Sampled(
            images=[png(choose.randint(20, 70), choose.randint(20, 70))] * count,
            fps=choose.choice([0.5, 1, 12.5, 29.97]),
            frames_indices=sorted(choose.choices(range(20 * count), k=count)),
            total_num_frames=choose.choice([count, 20 * count]),
            duration=choose.uniform(0.5, 4000),
        )
        file = video_from_frames(sampled.images, **sampled.description()).data
        result = tokenize(folder, chat, [inspect_video_file(file, Limits(), VideoLimits()).info])
        inputs = reference.inputs(reference.text(chat), [sampled])
        assert result.token_ids == inputs["input_ids"][0].tolist()
        if name in QWEN:
            np.testing.assert_array_equal(result.position_ids(), reference.position_ids(inputs))


@pytest.mark.parametrize(("name", "count"), [("qwen2_vl", 1), ("smolvlm", 1000)])
def test_a_list_of_a_length_that_the_model_cannot_take_is_refused(checkpoint, name, count):
    video = VideoInfo(2000, 1, 2000, Size(64, 48), listed_frames=tuple(range(count)))
    with pytest.raises(InvalidVideoError, match="and this model"):
        tokenize(checkpoint(name), Chat.question("", 0, 1), [video])


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_vl", "qwen3_vl"])
def test_text_and_token_ids_give_the_references_ids(checkpoint, name):
    folder = checkpoint(name)
    reference = reference_of(folder)
    bare = reference.processor.video_token
    text = f"{reference.text(Chat.question('What?', 1, 1))} Or {bare}?"
    expected = reference.inputs(text, [SHORT, LONG], [IMAGE])["input_ids"][0].tolist()
    ids = TokenIds(reference.processor.tokenizer.encode(text))
    assert tokenize(folder, RawText(text), [SHORT, LONG], [IMAGE]).token_ids == expected
    if name in QWEN:
        assert tokenize(folder, ids, [SHORT, LONG], [IMAGE]).token_ids == expected
    else:
        with pytest.raises(InvalidRequestError, match="<video> is no token of this model"):
            tokenize(folder, ids, [SHORT, LONG], [IMAGE])


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl"])
def test_a_placeholder_that_a_user_types_stays_text(checkpoint, name):
    folder = checkpoint(name)
    typed = tokenizer_of(folder)[1].placeholders[0]
    result = tokenize(folder, Chat.question(f"What is {typed}?", 0, 1), [SHORT])
    (placement,) = result.videos[0].placements
    after = result.token_ids[placement.offset + placement.length :]
    assert f"What is {typed}?" in reference_of(folder).processor.tokenizer.decode(after)
    assert result.token_ids[placement.runs[0].offset] not in after


@pytest.mark.parametrize(
    ("prompt", "videos", "message"),
    [
        (RawText("What?"), [SHORT], r"0 <\|video_pad\|> placeholder\(s\) for 1 video"),
        (TokenIds([5, 5]), [SHORT], r"2 <\|video_pad\|> placeholder\(s\) for 1 video"),
        (TokenIds([4, 5]), [SHORT], r"1 <\|image_pad\|> placeholder\(s\) for 0 image"),
        (Chat.question("What?"), [SHORT], r"video 1 \(index 0\) is in no message"),
        (Chat.question("What?", 0, 1), [], r"names video index 0, but the request has 0 video"),
    ],
)
def test_a_video_without_a_place_or_a_place_without_a_video_is_refused(
    checkpoint, prompt, videos, message
):
    with pytest.raises(InvalidRequestError, match=message):
        tokenize(checkpoint("qwen2_vl"), prompt, videos)


def test_a_video_in_a_developer_turn_is_kept(checkpoint):
    results = [
        tokenize(
            checkpoint("qwen2_vl"),
            Chat([Message("user", "What?"), Message(role, [VideoPart(0), "Look."])][::step]),
            [SHORT],
        )
        for role, step in [("developer", 1), ("system", -1)]
    ]
    assert results[0] == results[1]


@pytest.mark.parametrize("limit", ["bytes", "seconds", "pixels", "rows"])
def test_a_video_past_a_limit_is_refused_by_the_flags_name(checkpoint, limit):
    file, geometry = clip(), tokenizer_of(checkpoint("smolvlm"))[1].geometry
    most = {"bytes": len(file), "seconds": 2, "pixels": 96 * 64, "rows": 2 * 16}[limit]

    def lay_out(value):
        limits = VideoLimits(**{f"max_video_{limit}": value})
        video = inspect_video_file(file, Limits(), limits).info
        return lay_out_video(video, VideoVariant(geometry), limits)

    assert lay_out(most).plan.frames == (0, 59)
    with pytest.raises(LimitExceededError, match=rf"limit of {most - 1} \(--max-video-{limit}"):
        lay_out(most - 1)
