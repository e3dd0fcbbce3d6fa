"""Videos through a real vLLM, judged by transformers' tokens and log-probabilities."""

import json
import uuid
from contextlib import aclosing

import pytest
import torch

from mmstitch import Chat, ImagePart, Message, Sampling
from mmstitch.errors import InvalidRequestError
from mmstitch.types.prompt import VideoPart
from mmstitch_gateway.backends.request import GenerationOptions
from mmstitch_gateway.core.request_files import RequestImage, RequestVideo
from tests.support.clips import clip
from tests.support.pictures import opened, png, sha256
from tests.support.release import unpack_release
from tests.support.services import as_caller, eventually, prepare
from tests.support.video_reference import VideoReference
from tests.support.vllm import NEAR_TIE, install_connector, pip_install, with_connector

pytestmark = pytest.mark.vllm

# For Qwen2.5-VL, a pair is 31/30 s, and float32 and float64 round one pair's position differently.
LONG = clip(496, fps=24, size=(32, 24))
SHORT = clip(110, size=(70, 46))
IMAGES = [png(88, 40), png(32, 72)]
QUESTION = Chat.question("What happens?", 0, 1)
TOKENS = 8


def limits(**counts):
    return ("--limit-mm-per-prompt", json.dumps(counts))


# Each server allows a prompt fewer images and videos than it gets items.
NO_TOWER = ("--enable-mm-embeds", *limits(image=0, video=0))
SERVERS = {
    "smolvlm": ("--enable-mm-embeds", *limits(image=0)),
    "qwen2_vl": NO_TOWER,
    "qwen2_5_vl": (*limits(image=1, video=0), "--max-num-batched-tokens", 512),
    # A clip takes several steps, and does not fit vLLM's encoder cache at once.
    "qwen3_vl": (*limits(image=1, video=0), "--max-num-batched-tokens", 64),
    "qwen3_5": (*limits(image=1, video=0), "--dtype", "bfloat16"),  # vLLM's only dtype on a CPU
    "qwen2_5_vl with 0.1's connector": NO_TOWER,
    "qwen3_vl with 0.1's connector": limits(image=1, video=0),
}
EXACT = [name for name in SERVERS if name != "qwen3_5"]


@pytest.fixture(scope="module", params=SERVERS)
def served(request, checkpoint, plugin, redis, tmp_path_factory):
    name, _, old_connector = request.param.partition(" ")
    folder = tmp_path_factory.mktemp("served")
    if old_connector:
        plugin = install_connector(folder / "plugin", unpack_release(folder / "source"))
    if name == "smolvlm":  # vLLM loads transformers' processor, which needs it
        plugin = f"{plugin}:{pip_install(folder / 'words', 'num2words')}"
    model = checkpoint(name)
    with with_connector(model, plugin, redis, *SERVERS[request.param], pillow=False) as server:
        server.model = model
        yield server


@pytest.fixture
async def ask(services, served, redis, transport):
    """Gives each new token with the log-probabilities of the likeliest, by token ID."""
    encoder = await services.encoder(served.model, redis_url=redis.url)
    core = await services.core(
        served.model,
        encoders=[encoder.address],
        backend="vllm",
        backend_url=[served.url],
        backend_transport=transport,
        allow_request_image_options=True,
    )
    namespace = uuid.uuid4().hex  # so that it finds nothing in vLLM's caches

    async def ask(chat, videos, images=(), options=None, stream=False):
        fields = {"temperature": 0, "max_tokens": TOKENS, "logprobs": True, "top_logprobs": 20}
        how = GenerationOptions(sampling=Sampling(), stream=stream, passthrough=fields)
        files = [*map(RequestImage, images), *map(RequestVideo, videos)]
        with as_caller(namespace):
            async with aclosing(core.generate(chat, files, how, options)) as events:
                step, *_ = [event async for event in events]
        (choice,) = step.choices
        return list(choice.token_ids), choice.extra["logprobs"]["content"]

    ask.core, ask.namespace = core, namespace
    return ask


def transformers_answer(model, chat, videos, images=(), **options):
    """The new tokens, and the log-probabilities at each: (tokens, vocabulary)."""
    reference = VideoReference(model, **options)
    inputs = reference.inputs(reference.text(chat), videos, images)
    if images and "pixel_values_videos" not in inputs:
        inputs["pixel_values"] = tiles_in_order(reference, chat, videos, images)
        del inputs["pixel_attention_mask"]
    output = reference.model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
    return tokens, torch.cat(output.logits).log_softmax(-1)


def tiles_in_order(reference, chat, videos, images):
    """SmolVLM's processor has one name for the pixels of both, and keeps only the videos'."""
    tiles = []
    for part in chat.messages[0].parts:
        if isinstance(part, VideoPart):
            tiles.append(reference.inputs("<video>", [videos[part.index]])["pixel_values"])
        elif isinstance(part, ImagePart):
            image = opened(images[part.index])
            tiles.append(
                reference.processor.image_processor(image, return_tensors="pt").pixel_values
            )
    return torch.cat(tiles, dim=1)


def distance(listed, logprobs):
    """The largest gap between the likeliest tokens' log-probabilities, rank by rank."""
    ours = torch.tensor([top["logprob"] for top in listed["top_logprobs"]])
    return (ours - logprobs.topk(len(ours)).values).abs().max().item()


def assert_same_answer(ours, theirs):
    assert ours[0] == theirs[0]
    assert max(map(distance, ours[1], theirs[1])) < NEAR_TIE


def only(*names):
    return pytest.mark.parametrize("served", names, indirect=True, scope="module")


@only(*EXACT)
async def test_a_clip(ask, served):
    ours = await ask(QUESTION, [LONG])
    assert_same_answer(ours, transformers_answer(served.model, QUESTION, [LONG]))


@only(*EXACT)
async def test_images_between_videos(ask, served):
    parts = [VideoPart(0), "Is", ImagePart(0), "in", VideoPart(1), "or", ImagePart(1), "?"]
    chat, videos = Chat([Message("user", parts)]), [SHORT, LONG]
    ours = await ask(chat, videos, IMAGES)
    assert_same_answer(ours, transformers_answer(served.model, chat, videos, IMAGES))


@only(*EXACT)
async def test_one_clip_under_two_samplings_and_then_from_vllms_caches(ask, served):
    for fps in (2, 3, 2):
        ours = await ask(QUESTION, [SHORT], options={"fps": fps})
        assert_same_answer(ours, transformers_answer(served.model, QUESTION, [SHORT], fps=fps))


@only("qwen3_5")
async def test_in_bfloat16_an_answer_opens_as_transformers_does_and_is_nearest_to_it(ask, served):
    """transformers runs in float32, so rounding may tip a later token."""
    chat = Chat.question("What happens?", 1, 1)
    samplings = (2, 3)
    expected = {
        fps: transformers_answer(served.model, chat, [SHORT], IMAGES[:1], fps=fps)
        for fps in samplings
    }
    for fps, other in (samplings, samplings[::-1]):
        tokens, listed = await ask(chat, [SHORT], IMAGES[:1], {"fps": fps})
        same, different = (distance(listed[0], expected[key][1][0]) for key in (fps, other))
        assert tokens[:4] == expected[fps][0][:4] != expected[other][0][:4]
        assert 2 * same < different


@only("qwen3_vl", "qwen3_vl with 0.1's connector")
@pytest.mark.parametrize("transport", ["connector"])
async def test_a_clip_of_many_items_is_read_from_redis_once(ask, redis):
    def reads():
        """Only a read of an entry's values uses HMGET, or in release 0.1 HGETALL."""
        stats = redis.client.info("commandstats")
        return sum(
            stats.get(f"cmdstat_{name}", {}).get("calls", 0) for name in ("hmget", "hgetall")
        )

    await prepare(ask.core, [RequestVideo(LONG)], namespace=ask.namespace)
    await eventually(lambda: redis.client.keys(f"*{ask.namespace}*:{sha256(LONG)}"))
    before = reads()
    await ask(QUESTION, [LONG])
    assert reads() == before + 1


@only("qwen2_5_vl")
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_a_clip_larger_than_the_encoder_cache_is_refused_with_the_flag(ask, stream):
    with pytest.raises(InvalidRequestError, match=r"holds 512.* --max-num-batched-tokens 744 "):
        await ask(QUESTION, [LONG], options={"fps": 6}, stream=stream)
    await ask(QUESTION, [SHORT])
