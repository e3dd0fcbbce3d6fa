"""More tiny families through vLLM, against its own chat route and against transformers."""

import asyncio
import base64

import pytest

from mmstitch import Chat, Sampling
from tests.support.checkpoints import as_released, gemma4
from tests.support.clips import clip
from tests.support.pictures import png
from tests.support.reference import Reference
from tests.support.video_reference import VideoReference
from tests.support.vllm import said, user, with_connector

pytestmark = pytest.mark.vllm

# Sizes for vLLM's own route. Where a family has a video processor, vLLM cannot resize with Pillow,
# so these need no resize.
WITH_PILLOW = ("llava", "paddleocr_vl")
SIZES = {
    "llava": [(88, 40), (32, 72)],
    "paddleocr_vl": [(90, 41), (30, 70)],
    "internvl": [(16, 16), (16, 16)],
    "glm4v": [(88, 40), (32, 72)],
    "glm_ocr": [(88, 40), (32, 72)],
    "gemma4_small": [(84, 30), (42, 60)],
    "gemma4": [(84, 30), (42, 60)],
}
CONNECTOR_ONLY = ("paddleocr_vl", "gemma4_small", "gemma4")
WITH_VIDEO = ("internvl", "gemma4_small", "gemma4")


@pytest.fixture(scope="module", params=SIZES)
def served(request, checkpoint, plugin, redis, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp("served") / "model"
    if name == "gemma4_small":
        model = gemma4(folder, small=True)
    elif name == "llava":
        model = as_released(checkpoint(name), folder)
    else:
        model = checkpoint(name)
    flags = ["--trust-request-mm-kwargs"]
    with with_connector(model, plugin, redis, *flags, pillow=name in WITH_PILLOW) as server:
        server.name, server.model = name, model
        yield server


@pytest.fixture
async def both(in_front, served, transport):
    if transport == "inline" and served.name in CONNECTOR_ONLY:
        pytest.skip("it needs the connector")
    return await in_front(served, served.model, transport, allow_request_image_options=True)


async def test_two_images_give_the_answer_of_vllms_own_route(both, served):
    first, second = (png(*size, seed) for seed, size in enumerate(SIZES[served.name]))
    await both.agree([user(first, "Compare", second, "the two images.")], max_tokens=16)


async def test_requests_that_share_a_batch_get_the_answers_of_vllms_own_route(both, served):
    images = [png(*size, seed) for seed, size in enumerate(SIZES[served.name] * 3)]
    requests = [
        {"messages": [user(image, "What?")], "temperature": 0, "max_tokens": 4} for image in images
    ]
    replies = await asyncio.gather(*map(both.ours, requests))
    for body, ours in zip(requests, replies, strict=True):
        assert said(ours["choices"][0]) == said(both.theirs(body)["choices"][0])


async def test_images_that_are_resized_give_transformers_answer(both, served):
    if served.name == "gemma4":
        pytest.skip("on a CPU, vLLM does not attend to an image in both directions")
    chat, images = Chat.question("What?", 2), [png(90, 41), png(23, 70)]
    answer = await both.gateway.client.generate(chat, images, Sampling(8, temperature=0))
    assert answer.token_ids == Reference(served.model).greedy(chat, images, 8)[0]


def video_question(file, **sampling):
    url = f"data:video/mp4;base64,{base64.b64encode(file).decode()}"
    content = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": "What?"}]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 8}
    return body | {"media_io_kwargs": {"video": sampling}, "return_token_ids": True}


@pytest.mark.parametrize("sampling", [{"num_frames": 5}, {"num_frames": 6, "fps": 1}], ids=str)
async def test_a_video_gives_the_answer_of_vllms_own_route(both, served, sampling):
    if served.name not in WITH_VIDEO:
        pytest.skip("we serve only images for it")
    body = video_question(clip(110, size=SIZES[served.name][0]), **sampling)
    ours, theirs = await both.ours(body), both.theirs(body)
    assert ours["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
    assert said(ours["choices"][0]) == said(theirs["choices"][0])


async def test_a_video_that_is_resized_gives_transformers_answer(both, served):
    if served.name not in ("internvl", "gemma4_small"):
        pytest.skip("we serve only images for it, or vLLM on a CPU lacks its mask")
    file = clip(110, size=(70, 46))
    (choice,) = (await both.ours(video_question(file)))["choices"]
    expected, _ = VideoReference(served.model).greedy(Chat.question("What?", 0, 1), [file], 8)
    assert choice["token_ids"] == expected
