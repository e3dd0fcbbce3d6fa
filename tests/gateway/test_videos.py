"""Videos through a gateway's core, a tokenizer, an encoder and Redis, judged by transformers."""

import asyncio
import re
import struct
from functools import cache

import pytest

from mmstitch import CacheResult, Chat, Sampling
from mmstitch.errors import (
    ContextLengthError,
    InvalidRequestError,
    InvalidVideoError,
    LimitExceededError,
    OverloadedError,
    UnknownImageError,
)
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch_gateway.backends.request import GenerationOptions
from mmstitch_gateway.core.request_files import RequestImage, RequestVideo
from tests.support.clips import clip, packet_spans
from tests.support.pictures import png, sha256
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import as_caller, eventually, prepare
from tests.support.video_reference import VideoReference

FAMILIES = ["smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "internvl", "gemma4"]
ALLOWING = {"allow_request_image_options": True}
CLIP = clip(110, size=(70, 46))  # Qwen3 samples 7 of its frames, and repeats the last
IMAGE = png(40, 30)
reference_of = cache(VideoReference)


async def report_of(core, video, kwargs=None):
    return (await prepare(core, [video], kwargs)).videos[0]


def advice_in(error):
    return {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", str(error))}


@pytest.mark.parametrize("name", FAMILIES)
async def test_rows_and_answer_are_those_of_transformers(services, checkpoint, name):
    core = await services.core(checkpoint(name), backend="local")
    reference = reference_of(checkpoint(name))
    files = [CLIP, clip(3, rotation=90), clip(2, "webm", "libvpx", is_live=True)]
    prepared = await prepare(core, [*map(RequestVideo, files), RequestImage(IMAGE)])
    for file, embedding in zip(files, prepared.embeddings[1:], strict=True):
        assert relative_error(embedding.numpy(), reference.embedding(file)) < FLOAT32_PARITY

    chat = Chat.question("What happens?", 0, 1)
    options = GenerationOptions(sampling=Sampling(max_tokens=6, temperature=0), stream=False)
    with as_caller():
        step, report = [e async for e in core.generate(chat, [RequestVideo(CLIP)], options)]
    assert list(step.choices[0].token_ids) == reference.greedy(chat, [CLIP], 6)[0]
    assert report.videos[0].cache is CacheResult.MEMORY


async def test_a_known_file_is_not_decoded_by_any_encoder(
    services, checkpoint, redis_server, decodes
):
    model = checkpoint("qwen3_vl")
    cores = []
    for _ in range(2):
        encoder = await services.encoder(model, redis_url=redis_server.url)
        cores.append(await services.core(model, encoders=[encoder.address]))
    by_hash = RequestVideo(sha256=sha256(CLIP))
    with pytest.raises(UnknownImageError) as unknown:
        await prepare(cores[0], [by_hash, RequestImage(sha256=sha256(IMAGE))])
    assert set(unknown.value.hashes) == {sha256(CLIP), sha256(IMAGE)}

    first = await asyncio.gather(*(prepare(cores[0], [RequestVideo(CLIP)]) for _ in range(3)))
    await eventually(lambda: redis_server.client.keys(f"*:{sha256(CLIP)}"))
    second = await prepare(cores[1], [by_hash])
    assert len(decodes) == 1
    assert second.videos[0].cache is CacheResult.REDIS
    assert second.prompt == first[0].prompt
    assert second.embeddings[0].data == first[0].embeddings[0].data

    with as_caller():
        assert (await cores[1].cache.evict([sha256(CLIP)])).removed == (sha256(CLIP),)
    assert redis_server.client.keys() == []


async def test_a_known_frame_is_not_encoded_again(services, checkpoint, tower):
    model = checkpoint("smolvlm")
    core = await services.core(model, video_options={"fps": "30"})
    lossless = {"encoder": {"qp": "0"}, "size": (32, 32)}
    longer = clip(9, **lossless)
    assert (await report_of(core, RequestVideo(clip(6, **lossless)))).pieces_encoded == 6
    prepared = await prepare(core, [RequestVideo(longer)])
    assert (prepared.videos[0].pieces, prepared.videos[0].pieces_encoded, tower.pieces) == (9, 3, 9)
    expected = VideoReference(model, video_sampling={"fps": 30, "max_frames": 64}).embedding(longer)
    assert relative_error(prepared.embeddings[0].numpy(), expected) < FLOAT32_PARITY


async def test_a_videos_frames_do_not_push_it_out_of_memory(services, checkpoint):
    model, video = checkpoint("smolvlm"), RequestVideo(clip(9))
    entry_bytes = 4 * reference_of(model).config.text_config.hidden_size * 16 * 9
    encoder = await services.encoder(model, memory_cache_bytes=3 * entry_bytes // 2)
    core = await services.core(model, encoders=[encoder.address], video_options={"fps": "30"})
    assert len((await prepare(core, [video])).embeddings[0].data) == entry_bytes
    assert (await report_of(core, video)).cache is CacheResult.MEMORY


async def test_a_requests_options_are_honoured_and_are_part_of_the_key(services, checkpoint):
    model = checkpoint("qwen2_5_vl")
    core = await services.core(model, **ALLOWING)
    await prepare(core, [RequestVideo(CLIP)])
    prepared = await prepare(core, [RequestVideo(CLIP), RequestImage(IMAGE)], {"fps": 3})
    assert prepared.videos[0].cache is CacheResult.MISS
    expected = VideoReference(model, fps=3).embedding(CLIP)
    assert relative_error(prepared.embeddings[1].numpy(), expected) < FLOAT32_PARITY
    for same in ({"videos_kwargs": {"fps": 3.0}}, {"fps": 2}):
        assert (await report_of(core, RequestVideo(CLIP), same)).cache is CacheResult.MEMORY
    with pytest.raises(InvalidRequestError, match="unknown video option 'num_frames'"):
        await prepare(core, [RequestVideo(CLIP)], {"num_frames": 8})


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_vl", "qwen3_vl"])
async def test_a_clip_that_does_not_fit_is_refused_with_options_that_do(
    services, checkpoint, decodes, name
):
    core = await services.core(checkpoint(name), video_options={"fps": "30"}, **ALLOWING)
    files = [RequestVideo(clip(240))] * 3
    with pytest.raises(ContextLengthError, match="videos expanded") as refusal:
        await prepare(core, files)
    assert decodes == []
    advice = advice_in(refusal.value)
    with as_caller():
        tokenized = await core.tokenize(Chat.question("", 0, 3), files, Stopwatch(), advice)
    assert core.info.context_length / 4 < len(tokenized.token_ids) < core.info.context_length


async def test_advice_past_the_limit_on_rows_fits_the_context_too_and_warming_gets_it(
    services, checkpoint, redis_server, decodes
):
    model, file = checkpoint("qwen3_vl"), clip(150, scale=2)
    encoder = await services.encoder(model, redis_url=redis_server.url)
    options = {"fps": "30", "max_pixels": "10000000"}
    settings = {"encoders": [encoder.address], "backend": "none", "video_options": options}
    gateway = await services.gateway(model, **settings)
    with pytest.raises(ContextLengthError, match="rows") as of_warming:
        await gateway.client.warm(file)
    core = await services.core(model, max_video_rows=1500, **settings, **ALLOWING)
    with pytest.raises(LimitExceededError, match="--max-video-rows") as of_request:
        await prepare(core, [RequestVideo(file)])
    assert decodes == []
    for refusal in (of_warming, of_request):
        with as_caller():
            arguments = ([RequestVideo(file)], Stopwatch(), advice_in(refusal.value))
            tokenized = await core.tokenize(Chat.question("", 0, 1), *arguments)
        assert len(tokenized.token_ids) < core.info.context_length


@pytest.mark.parametrize("service", ["gateway", "encoder"])
async def test_warming_videos_leave_room_for_the_bytes_of_live_requests(
    services, checkpoint, redis_server, tower, service
):
    model, padding = checkpoint("qwen2_vl"), 300_000
    box = struct.pack(">I4s", padding, b"free").ljust(padding, b"\0")
    first, second, live = (clip(frames) + box for frames in (4, 5, 6))
    limits = {"gateway": {}, "encoder": {}}
    limits[service] = {"max_request_bytes": 2 * padding, "max_open_request_bytes": 3 * padding}
    encoder = await services.encoder(model, redis_url=redis_server.url, **limits["encoder"])
    gateway = await services.gateway(
        model, encoders=[encoder.address], backend="none", **limits["gateway"]
    )
    with tower.held():
        warming = asyncio.create_task(gateway.client.warm(first))
        await eventually(lambda: tower.batches)
        refused = asyncio.create_task(gateway.client.warm(second))
        await eventually(lambda: refused.done() or tower.images_queued > 1)
        asking = asyncio.create_task(gateway.client.prepare("", videos=[live]))
        queued = tower.images_queued
        await eventually(lambda: asking.done() or tower.images_queued > queued)
    await asyncio.gather(asking, warming)
    with pytest.raises(OverloadedError, match="--max-open-request-bytes"):
        await refused
    assert gateway.client.uploaded_bytes == len(first) + len(live)
    assert (await gateway.client.warm(second)).cache is CacheResult.MISS


async def test_a_live_request_takes_a_video_past_those_that_are_warmed_before_it(
    services, checkpoint, redis_server, tower, decodes
):
    model, ahead, behind = checkpoint("smolvlm"), clip(20), clip(3, size=(48, 32))
    encoder = await services.encoder(model, redis_url=redis_server.url, batch_tokens=1)
    gateway = await services.gateway(
        model, encoders=[encoder.address], backend="none", video_options={"fps": "30"}
    )

    async def is_waiting():
        (status,) = await gateway.client.lookup([behind])
        return status.size

    with tower.held():
        tasks = [asyncio.create_task(gateway.client.warm(ahead))]
        await eventually(lambda: tower.batches)
        tasks.append(asyncio.create_task(gateway.client.warm(behind)))
        await eventually(is_waiting)
        assert len(decodes) == 1
        live = asyncio.create_task(gateway.client.prepare("", videos=[behind]))
        await eventually(lambda: len(decodes) == 2)
    assert (await live).videos[0].cache is CacheResult.JOINED
    await asyncio.gather(*tasks)


async def test_a_broken_video_is_named_and_the_next_request_is_served(services, checkpoint):
    core = await services.core(checkpoint("qwen2_vl"))
    damaged = bytearray(CLIP)
    for span in packet_spans(CLIP)[50:]:
        damaged[span] = bytes(span.stop - span.start)
    for broken, cause in ((CLIP[: len(CLIP) // 2], "cut short"), (bytes(damaged), "damaged")):
        with pytest.raises(InvalidVideoError, match=f"video 2: .*{cause}"):
            await prepare(core, [RequestVideo(clip(4)), RequestVideo(broken)])
    assert (await report_of(core, RequestVideo(CLIP))).cache is CacheResult.MISS


async def test_each_service_holds_a_video_to_its_own_limits(services, checkpoint, decodes):
    model = checkpoint("qwen2_vl")
    encoder = await services.encoder(model, max_video_seconds=3)
    core = await services.core(model, encoders=[encoder.address], max_video_pixels=4000)
    for file, flag in ((CLIP, "seconds"), (clip(4), "pixels")):
        with pytest.raises(LimitExceededError, match=f"video 1: .*--max-video-{flag}"):
            await prepare(core, [RequestVideo(file)])
    assert decodes == []


async def test_a_model_without_video_says_so(services, tiny):
    with pytest.raises(InvalidRequestError, match=r"video is not supported for .*'idefics3'"):
        await prepare(await services.core(tiny), [RequestVideo(CLIP)])
