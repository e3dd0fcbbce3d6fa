"""What the gateway sends to vLLM for a video. tests/vllm/test_videos.py has the real server."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

from mmstitch import Chat, ImagePart, Message, Sampling, Size
from mmstitch.errors import InvalidRequestError
from mmstitch.models.checkpoint import Checkpoint
from mmstitch.types.prompt import VideoPart
from mmstitch.types.results import Dtype, EmbeddingHeader
from mmstitch.types.video import VideoInfo
from mmstitch_gateway.backends.request import GenerationOptions
from mmstitch_gateway.backends.vllm.items import MultimodalItem
from mmstitch_gateway.backends.vllm.video_time import second_per_grid
from mmstitch_gateway.core.request_files import RequestImage, RequestVideo
from tests.support.clips import clip
from tests.support.pictures import png, sha256
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import as_caller
from tests.support.stand_in import StandIn, decode_item, error
from tests.support.video_reference import VideoReference

CLIP = clip(110, size=(70, 46))
IMAGE = png(40, 32)
MIXED = Chat([Message("user", [VideoPart(0), "Is this in it?", ImagePart(0)])])
TOO_LARGE = "a(n) video item with 732 embedding tokens, which exceeds the encoder cache size 512."
reference_of = cache(VideoReference)


@pytest.fixture
def in_front(services, checkpoint):
    """A stand-in, which gains `ask`: a request through a gateway's core. It gives the last step."""

    async def start(name, redis=None):
        model = checkpoint(name)
        server = StandIn(model, connector=bool(redis))
        await services.enter_async_context(server.running())
        encoder = await services.encoder(model, redis_url=redis and redis.url)
        core = await services.core(
            model,
            encoders=[encoder.address],
            backend="vllm",
            backend_url=[server.url],
            allow_request_image_options=True,
        )

        async def ask(video=None, options=None):
            files = [RequestImage(IMAGE), video or RequestVideo(CLIP)]
            how = GenerationOptions(sampling=Sampling(), stream=False)
            with as_caller():
                step, _ = [event async for event in core.generate(MIXED, files, how, options)]
            return step

        server.ask = ask
        return server

    return start


def items_in(request):
    """In the prompt's order."""
    features, items = request["features"], []
    for modality, texts in features["kwargs_data"].items():
        keys, places = features["mm_hashes"][modality], features["mm_placeholders"][modality]
        for key, place, text in zip(keys, places, texts, strict=True):
            tensors, _ = decode_item(text)
            items.append(SimpleNamespace(modality=modality, key=key, tensors=tensors, **place))
    return sorted(items, key=lambda item: item.offset)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl"])
async def test_each_frame_or_pair_goes_as_an_image(in_front, checkpoint, name):
    server, reference = await in_front(name), reference_of(checkpoint(name))
    await server.ask()
    (request,) = server.generated
    inputs = reference.inputs(reference.text(MIXED), [CLIP], [IMAGE])
    assert request["token_ids"] == inputs["input_ids"][0].tolist()
    assert list(request["features"]["kwargs_data"]) == ["image"]

    items = items_in(request)
    pieces = 4
    row_tokens = [getattr(reference.config, f"{kind}_token_id", -1) for kind in ("image", "video")]
    positions = [item.offset + index for item in items for index in range(item.length)]
    assert positions == np.flatnonzero(np.isin(request["token_ids"], row_tokens)).tolist()
    rows = np.concatenate([item.tensors["image_embeds"] for item in items[:pieces]])
    assert relative_error(rows, reference.embedding(CLIP)) < FLOAT32_PARITY
    assert len({item.key for item in items}) == len(items)
    for _, *grid in inputs.get("video_grid_thw", np.empty(0)).tolist():
        assert all(i.tensors["image_grid_thw"].tolist() == [1, *grid] for i in items[:pieces])


async def test_qwen2s_clip_is_one_video_item_beside_the_image(in_front, checkpoint):
    server, reference = await in_front("qwen2_5_vl"), reference_of(checkpoint("qwen2_5_vl"))
    server.usage_details = {"prompt_tokens_details": {"cached_tokens": 0}}
    step = await server.ask()
    inputs = reference.inputs(reference.text(MIXED), [CLIP], [IMAGE])
    ids = inputs["input_ids"][0].tolist()
    counts = {}
    for item, kind in zip(items_in(server.generated[0]), ["video", "image"], strict=True):
        token = getattr(reference.config, f"{kind}_token_id")
        counts[kind] = ids.count(token)
        assert (item.modality, item.offset, item.length) == (kind, ids.index(token), counts[kind])
        assert [item.tensors[f"{kind}_grid_thw"].tolist()] == inputs[f"{kind}_grid_thw"].tolist()
    video, _ = items_in(server.generated[0])
    assert relative_error(video.tensors["video_embeds"], reference.embedding(CLIP)) < FLOAT32_PARITY
    assert step.usage.extra["prompt_tokens_details"]["multimodal_tokens"] == counts
    times = reference.position_ids(inputs)[0, video.offset :][: video.length] - video.offset
    step_size = (
        video.tensors["second_per_grid_ts"] * reference.config.vision_config.tokens_per_second
    )
    assert sorted(set(times)) == [int(pair * step_size) for pair in range(3)]


def test_the_same_rows_at_other_times_have_another_key():
    """Or vLLM's prefix cache would serve one with the other's positions."""
    embedding = EmbeddingHeader("", Size(1, 1), Dtype.FLOAT32, (8, 4), "entry")
    slow, fast = (
        MultimodalItem(embedding, 0, 8, 0, {"second_per_grid_ts": seconds}, "video")
        for seconds in (1.0, 0.5)
    )
    assert slow.key != fast.key


@pytest.mark.parametrize(("name", "tokens_per_second"), [("qwen2_vl", 1), ("qwen2_5_vl", 4)])
@pytest.mark.parametrize("frames", [2, 48, 112, 496, 620, 720])
def test_vllms_arithmetic_gives_transformers_time_positions(
    checkpoint, name, tokens_per_second, frames
):
    """With Qwen2.5-VL's own `second_per_grid_ts`, it would not for 496 and 620 frames."""
    reference = reference_of(checkpoint(name))
    video = VideoInfo(frames, 24, frames / 24, Size(16, 16))
    inputs = reference.inputs("<|video_pad|>", [video])
    pairs = inputs["video_grid_thw"][0, 0].item()
    times = reference.position_ids(inputs)[0].reshape(pairs, -1)[:, 0].tolist()
    seconds = second_per_grid(times, Checkpoint.open(str(checkpoint(name)), None))
    assert [int(pair * (seconds * tokens_per_second)) for pair in range(pairs)] == times


async def test_by_connector_a_clips_items_share_one_entry_under_keys_that_cover_its_sampling(
    in_front, redis_server
):
    server = await in_front("qwen3_vl", redis_server)
    await server.ask()
    await server.ask(RequestVideo(sha256=sha256(CLIP)))
    await server.ask(options={"fps": 2.2})  # as many pairs, of other frames
    first, by_hash, resampled = ([item.key for item in items_in(r)] for r in server.generated)
    assert first == by_hash
    assert (len(resampled), set(first) & set(resampled)) == (len(first), {first[-1]})

    *pairs, _ = items_in(server.generated[0])
    assert all(list(pair.tensors) == ["image_grid_thw"] for pair in pairs)
    parameters = server.generated[0]["ec_transfer_params"]
    assert list(parameters) == ["mmstitch"]  # all that release 0.1's connector reads
    references = [parameters["mmstitch"][pair.key] for pair in pairs]
    (entry,) = {reference["key"] for reference in references}
    assert redis_server.client.exists(entry)
    assert [r["first_row"] for r in references] == [i * pairs[0].length for i in range(len(pairs))]


async def test_a_clip_that_the_connector_fails_is_repeated_inline(in_front, redis_server):
    server = await in_front("qwen2_vl", redis_server)
    server.answer = lambda r: [error(500, "Internal") if "ec_transfer_params" in r else "Inline"]
    assert (await server.ask()).choices[0].text == "Inline"
    (referred, _), (inline, _) = map(items_in, server.generated)
    assert (referred.modality, referred.key) == (inline.modality, inline.key)
    assert inline.tensors.keys() - referred.tensors.keys() == {"video_embeds"}


async def test_a_clip_too_large_for_vllms_encoder_cache_is_refused_with_the_flag(in_front):
    server = await in_front("qwen2_vl")
    server.answer = lambda _: [error(400, TOO_LARGE)]
    with pytest.raises(InvalidRequestError, match=r"one video .* --max-num-batched-tokens 732 "):
        await server.ask()
