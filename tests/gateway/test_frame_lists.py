"""A frame list's rows, and what it shares with other videos. test_video_parts.py has its HTTP."""

import numpy as np
import pytest
from PIL import Image

from mmstitch import CacheResult, video_from_frames
from mmstitch_gateway.core.request_files import RequestVideo
from tests.support.clips import clip, played
from tests.support.pictures import as_file, picture, png, sha256
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import eventually, prepare
from tests.support.video_reference import Sampled, VideoReference


def listed(images, **description):
    return RequestVideo(video_from_frames(images, **description).data)


@pytest.mark.parametrize("name", ["smolvlm", "qwen2_5_vl", "qwen3_vl"])
async def test_rows_are_those_of_transformers(services, checkpoint, name):
    images = [as_file(picture(70, 46, seed), "JPEG") for seed in (1, 2, 2, 3, 4)]
    sampled = Sampled(images, 10, [3, 8, 8, 40, 77], 80, 8)
    core = await services.core(checkpoint(name))
    prepared = await prepare(core, [listed(images, **sampled.description())])
    expected = VideoReference(checkpoint(name)).embedding(sampled)
    assert relative_error(prepared.embeddings[0].numpy(), expected) < FLOAT32_PARITY


async def test_a_frame_of_an_earlier_file_or_list_is_not_encoded_again(services, checkpoint):
    core = await services.core(checkpoint("smolvlm"), video_options={"fps": "30"})
    file = clip(3, size=(32, 32))
    of_file = [as_file(Image.fromarray(np.ascontiguousarray(frame))) for frame in played(file)]
    new = [png(32, 32, seed) for seed in range(3)]
    videos = [RequestVideo(file), listed([*of_file[1:], *new[:2]]), listed(new, fps=5)]
    reports = [(await prepare(core, [video])).videos[0] for video in videos]
    assert [(r.pieces, r.pieces_encoded) for r in reports] == [(3, 3), (4, 2), (3, 1)]


async def test_its_description_comes_back_from_redis(services, checkpoint, redis_server):
    model = checkpoint("qwen3_vl")
    cores = []
    for _ in range(2):
        encoder = await services.encoder(model, redis_url=redis_server.url)
        cores.append(await services.core(model, encoders=[encoder.address]))
    video = listed([png(32, 32, seed) for seed in range(3)], fps=7, frames_indices=[2, 30, 31])
    first = await prepare(cores[0], [video])
    await eventually(lambda: redis_server.client.keys(f"*:{sha256(video.data)}"))
    second = await prepare(cores[1], [RequestVideo(sha256=sha256(video.data))])
    assert second.videos[0].cache is CacheResult.REDIS
    assert second.prompt == first.prompt
