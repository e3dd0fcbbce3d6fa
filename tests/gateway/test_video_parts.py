"""`video_url` parts and `media_io_kwargs`, through real HTTP and judged by transformers."""

import base64
import json
import re
import weakref
from functools import cache

import openai
import pytest
import pytest_asyncio

from mmstitch import Chat, ImagePart, Message, Sampling, VideoPart, video_from_frames
from mmstitch_gateway.core.intake import Intake
from mmstitch_gateway.frontends.http.bodies import SplitBody
from tests.support.api_requests import text, turn
from tests.support.clips import clip
from tests.support.origin import serving_origin
from tests.support.pictures import as_file, data_url, picture, png, sha256
from tests.support.services import Services
from tests.support.video_reference import Sampled, VideoReference

CLIP, SHORT, IMAGE = clip(110, size=(70, 46)), clip(6), png(40, 30)
MAX_BYTES = len(CLIP)
in_module_loop = pytest.mark.asyncio(loop_scope="module")
reference_of = cache(VideoReference)


def video(source, **keys):
    if isinstance(source, bytes):
        source = "data:video/mp4;base64," + base64.b64encode(source).decode()
    return {"type": "video_url", "video_url": {"url": source}, **keys}


def frames(files):
    return video("data:video/jpeg;base64," + ",".join(base64.b64encode(f).decode() for f in files))


def jpeg(seed, size=(40, 30)):
    return as_file(picture(*size, seed), "JPEG")


def image(file):
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def body_of(*parts, video_kwargs=None, **fields):
    if video_kwargs is not None:
        fields["media_io_kwargs"] = {"video": video_kwargs}
    return {"messages": [turn("user", *parts, text("What?"))], **fields}


def expected_ids(model, videos, images=(), **options):
    reference = reference_of(model, **options)
    chat = Chat.question("What?", len(images), len(videos))
    return reference.inputs(reference.text(chat), videos, images)["input_ids"][0].tolist()


async def tokens(gateway, *parts, **fields):
    response = await gateway.http.post("/tokenize", json=body_of(*parts, **fields))
    assert response.status_code == 200, response.text
    return response.json()["tokens"]


async def refusal(gateway, *parts, **fields):
    response = await gateway.http.post("/v1/chat/completions", json=body_of(*parts, **fields))
    assert response.status_code == 400, response.text
    return response.json()["error"]


@pytest.fixture
def origin():
    with serving_origin(clip(100, size=(70, 46)), {"ETag": '"1"'}) as server:
        yield server


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_vl")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(model):
    """It takes a request's options. `strict` does not, and shares its peers."""
    async with Services() as services:
        peers = (await services.tokenizer(model)).address, [(await services.encoder(model)).address]
        gateway = await services.gateway(
            model,
            *peers,
            backend="local",
            allow_request_image_options=True,
            allowed_image_hosts="127.0.0.1",
            max_image_bytes=len(IMAGE),
            max_video_bytes=MAX_BYTES,
            max_request_images=4,
        )
        gateway.strict = await services.gateway(model, *peers, backend="none")
        client = await services.enter_async_context(
            openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0)
        )

        async def ask(*parts, stream=False, **fields):
            fields = body_of(*parts, **fields)
            return await client.chat.completions.create(
                model="any",
                messages=fields.pop("messages"),
                max_tokens=4,
                temperature=0,
                stream=stream,
                extra_body=fields,
            )

        gateway.ask = ask
        yield gateway


@in_module_loop
async def test_images_and_videos_mix_and_get_the_answer_of_transformers(gateway, model):
    chat = Chat([Message("user", [VideoPart(0), ImagePart(0), VideoPart(1), "What?"])])
    _, expected = reference_of(model).greedy(chat, [CLIP, SHORT], 4, [IMAGE])
    reply = await gateway.ask(video(CLIP), image(IMAGE), video(SHORT))
    assert reply.choices[0].message.content == expected
    assert [report["sha256"] for report in reply.mmstitch["videos"]] == [
        sha256(CLIP),
        sha256(SHORT),
    ]
    assert reply.mmstitch["videos"][0].keys() == reply.mmstitch["images"][0].keys()

    by_hash = video(f"sha256:{sha256(CLIP)}"), image(IMAGE), video(f"sha256:{sha256(SHORT)}")
    chunks = [chunk async for chunk in await gateway.ask(*by_hash, stream=True)]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert [report["cache"] for report in chunks[-1].mmstitch["videos"]] == ["memory", "memory"]


@in_module_loop
async def test_each_spelling_of_a_part_gives_the_same_prompt(gateway, model):
    url = video(SHORT)["video_url"]["url"]
    expected = expected_ids(model, [SHORT])
    for part in (video(SHORT), {"video_url": url}, {"type": "video_url", "video_url": url}):
        assert await tokens(gateway, part) == expected


@in_module_loop
async def test_a_hash_or_a_uuid_names_a_video_that_was_sent(gateway):
    file, alone = clip(7), {"type": "video_url", "uuid": "mine"}
    unknown = await refusal(gateway, video(f"sha256:{sha256(file)}"))
    assert (unknown["code"], unknown["sha256"]) == ("unknown_image", [sha256(file)])
    assert "the uuid 'mine'" in (await refusal(gateway, alone))["message"]
    await gateway.ask(video(file, uuid="mine"))
    assert (await gateway.ask(alone)).mmstitch["videos"][0]["sha256"] == sha256(file)


@in_module_loop
async def test_a_link_is_downloaded_once_and_under_the_limit_for_videos(gateway, origin):
    assert len(IMAGE) < len(origin.file) <= MAX_BYTES
    for cached in ("miss", "memory"):
        (report,) = (await gateway.ask(video(origin.url))).mmstitch["videos"]
        assert (report["sha256"], report["cache"]) == (sha256(origin.file), cached)
    assert origin.statuses == [200, 304]

    origin.file, origin.headers = CLIP + b"\0", {}
    error = await refusal(gateway, video(SHORT), video(origin.url))
    assert error["message"].startswith("video 2: ")
    assert "--max-video-bytes" in error["message"]
    elsewhere = await gateway.strict.http.post("/tokenize", json=body_of(video(origin.url)))
    assert elsewhere.json()["error"]["code"] == "invalid_video"
    assert "--allowed-image-hosts" in elsewhere.text


@in_module_loop
@pytest.mark.parametrize(
    ("source", "code", "cause"),
    [
        (CLIP[: len(CLIP) // 2], "invalid_video", "cut short"),
        (IMAGE, "invalid_video", "not an MP4"),
        (CLIP + b"\0", "limit_exceeded", "--max-video-bytes"),
        ("data:video/mp4;base64,a!bc", "invalid_video", "not valid base64"),
        ("data:video/mp4;base64,", "invalid_video", "empty"),
        ("file:///clip.mp4", "invalid_video", "for a cached video"),
        ("sha256:abc", "invalid_request", "64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_video_is_named_by_its_number_among_the_videos(gateway, source, code, cause):
    error = await refusal(gateway, image(IMAGE), video(SHORT), video(source))
    assert (error["code"], error["message"][:9]) == (code, "video 2: ")
    assert cause in error["message"]


@in_module_loop
async def test_images_and_videos_share_one_limit_on_their_number(gateway):
    error = await refusal(gateway, *[image(IMAGE)] * 2, *[video(SHORT)] * 3)
    assert "5 images and videos is over the limit of 4" in error["message"]


@in_module_loop
async def test_media_io_kwargs_set_the_video_options(gateway, model):
    default = expected_ids(model, [CLIP], [IMAGE])
    parts = image(IMAGE), video(CLIP)
    for options in ({"fps": 3}, {"max_frames": 4}, {"min_frames": 10}):
        expected = expected_ids(model, [CLIP], [IMAGE], **options)
        assert await tokens(gateway, *parts, video_kwargs=options) == expected != default
    both = {"video_kwargs": {"fps": 9}, "mm_processor_kwargs": {"fps": 9, "max_frames": 20}}
    expected = expected_ids(model, [CLIP], [IMAGE], fps=9, max_frames=20)
    assert await tokens(gateway, *parts, **both) == expected

    asks_nothing = {"num_frames": -1, "do_sample_frames": False, "backend": None}
    assert await tokens(gateway.strict, *parts, video_kwargs=asks_nothing) == default
    refused = await gateway.strict.http.post(
        "/tokenize", json=body_of(*parts, video_kwargs={"fps": 3})
    )
    assert refused.json()["error"]["param"] == "media_io_kwargs.video"
    assert "--allow-request-image-options" in refused.text


@in_module_loop
@pytest.mark.parametrize(
    ("fields", "field", "cause"),
    [
        ({"video_kwargs": {"num_frames": 8}}, "media_io_kwargs.video", "'num_frames'"),
        ({"video_kwargs": {"max_frames": 1}}, "media_io_kwargs.video", "max_frames"),
        ({"video_kwargs": {"fps": 0}}, "media_io_kwargs.video.fps", "greater than 0"),
        ({"video_kwargs": {"backend": "opencv"}}, "media_io_kwargs.video.backend", "not supported"),
        (
            {"video_kwargs": {"do_sample_frames": True}},
            "media_io_kwargs.video.do_sample_frames",
            "only false",
        ),
        ({"media_io_kwargs": {"image": {"a": 1}}}, "media_io_kwargs.image", "not supported"),
        (
            {"video_kwargs": {"fps": 3}, "mm_processor_kwargs": {"videos_kwargs": {"fps": 4}}},
            "media_io_kwargs.video.fps",
            "another value",
        ),
        (
            {"video_kwargs": {"fps": 3}, "mm_processor_kwargs": {"max_frames": 1}},
            "mm_processor_kwargs",
            "max_frames",
        ),
    ],
)
async def test_an_option_is_refused_under_the_field_that_gave_it(gateway, fields, field, cause):
    error = await refusal(gateway, video(SHORT), **fields)
    assert (error["param"], error["message"].partition(":")[0]) == (field, field)
    assert cause in error["message"]


@in_module_loop
async def test_what_a_part_says_beside_its_video_is_not_lost_in_silence(gateway):
    url = video(SHORT)["video_url"]
    for part, field in [
        (video(SHORT, fps=1), "fps"),
        ({"video_url": url | {"max_pixels": 9}}, "video_url.max_pixels"),
        (image(IMAGE) | {"video_url": url}, "video_url"),
    ]:
        assert (await refusal(gateway, part))["param"] == f"messages.0.content.0.{field}"
    assert "a video needs a url" in (await refusal(gateway, {"type": "video_url"}))["message"]


@in_module_loop
async def test_the_routes_where_vllm_takes_no_video_refuse_it_by_name(gateway):
    part = video(SHORT)
    result = {"type": "function_call_output", "call_id": "1", "output": [part]}
    for route, body in [
        ("/v1/responses", {"input": [turn("user", part)]}),
        ("/v1/responses", {"input": [result]}),
        ("/v1/messages", body_of(part, max_tokens=1)),
        ("/v1/messages/count_tokens", body_of(part)),
    ]:
        response = await gateway.http.post(route, json=body)
        assert (response.status_code, "video_url" in response.text) == (400, True)


@in_module_loop
async def test_media_io_kwargs_never_reach_vllm(before_vllm):
    route = "/v1/chat/completions"
    expected = await before_vllm.prompt_of(route, body_of())
    assert await before_vllm.prompt_of(route, body_of(video_kwargs={"fps": 3})) == expected
    assert "media_io_kwargs" not in before_vllm.server.rendered[-1]
    assert "video is not supported" in (await refusal(before_vllm, video(SHORT)))["message"]


@in_module_loop
async def test_a_frame_list_is_taken_whole_with_its_description_and_needs_no_flag(gateway, model):
    many = [jpeg(seed) for seed in range(35)]  # vLLM would drop three
    plain = Sampled(many, 1, list(range(35)), 35, 35)
    assert await tokens(gateway.strict, frames(many)) == expected_ids(model, [plain])

    sampled = Sampled(many[:3], 25, [10, 60, 240], 250, 10)
    kwargs = sampled.description() | {"num_frames": 3, "do_sample_frames": False}
    body = json.dumps(body_of(frames(sampled.images), video_kwargs=kwargs))
    escaped = body.replace("/", "\\/")  # as PHP writes JSON
    for content in (body, escaped):
        response = await gateway.strict.http.post("/tokenize", content=content)
        assert response.json()["tokens"] == expected_ids(model, [sampled])


@in_module_loop
async def test_a_frame_list_is_cached_as_the_file_that_python_makes_of_it(gateway, model):
    sampled = Sampled([jpeg(seed) for seed in (40, 41, 42)], 2, [0, 3, 9], 12, 6)
    _, expected = reference_of(model).greedy(Chat.question("What?", 0, 1), [sampled], 4)
    file = video_from_frames(sampled.images, **sampled.description()).data
    first = await gateway.ask(frames(sampled.images), video_kwargs=sampled.description())
    by_hash = await gateway.ask(video(f"sha256:{sha256(file)}"))
    assert [reply.choices[0].message.content for reply in (first, by_hash)] == [expected] * 2
    assert by_hash.mmstitch["videos"][0]["cache"] == "memory"
    answer = await gateway.client.generate("What?", [], Sampling(4, temperature=0), videos=[file])
    assert (answer.text, answer.summary.videos[0].cache) == (expected, "memory")


@in_module_loop
async def test_fps_describes_a_list_and_samples_a_file_beside_it(gateway, model):
    sampled = Sampled([jpeg(0), jpeg(1)], 4, [0, 1], 2, 0.5)
    ids = await tokens(gateway, frames(sampled.images), video(CLIP), video_kwargs={"fps": 4})
    assert ids == expected_ids(model, [sampled, CLIP], fps=4)


TWO = [jpeg(0), jpeg(1)]


@in_module_loop
@pytest.mark.parametrize(
    ("part", "kwargs", "cause"),
    [
        (frames([*TWO, jpeg(2, (30, 40))]), {}, "frame 3 of the list: it is 30x40, not 40x30"),
        (frames([*TWO, b""]), {}, "frame 3 of the list: the file is empty"),
        (frames([jpeg(0), jpeg(1)[:-90]]), {}, "frame 2 of the list: the JPEG file is damaged"),
        (frames([jpeg(0), IMAGE + b"a"]), {}, "frame 2 of the list: .* \\(--max-image-bytes"),
        (video("data:video/jpeg;base64,AAAA,a!bc"), {}, "frame 2 of the list: .*not valid base64"),
        (frames(TWO * 40), {}, ".*--max-video-bytes"),
        (frames(TWO), {"frames_indices": [1]}, "frames_indices has 1 number"),
        (frames(TWO), {"total_num_frames": 1}, "total_num_frames is 1"),
        (frames(TWO), {"max_frames": 1}, "media_io_kwargs.video.max_frames is 1"),
        (frames(TWO), {"num_frames": 1}, "media_io_kwargs.video.num_frames is 1"),
        (frames(TWO), {"min_frames": 3}, "media_io_kwargs.video.min_frames is 3"),
        (frames(TWO), {"duration": 1, "total_num_frames": 10**6}, ".*--max-video-seconds"),
        (frames(TWO), {"duration": 1, "frames_indices": [0, 10**6]}, ".*--max-video-seconds"),
    ],
)
async def test_a_bad_frame_list_is_refused_with_its_cause(gateway, part, kwargs, cause):
    error = await refusal(gateway, part, video_kwargs=kwargs)
    assert re.match(f"video 1: {cause}", error["message"])
    assert error["code"] != "invalid_image"


@in_module_loop
async def test_a_description_without_a_frame_list_is_refused(gateway):
    error = await refusal(gateway, video(SHORT), video_kwargs={"duration": 2})
    assert error["param"] == "media_io_kwargs.video.duration"


@in_module_loop
async def test_a_list_takes_the_options_that_size_and_refuses_those_that_sample(gateway, model):
    sampled, size = Sampled(TWO, 1, [0, 1], 2, 2), {"shortest_edge": 9000, "longest_edge": 9999}
    ids = await tokens(gateway, frames(TWO), mm_processor_kwargs={"size": size})
    chat, reference = Chat.question("What?", 0, 1), VideoReference(model, size=size)
    assert ids == reference.inputs(reference.text(chat), [sampled])["input_ids"][0].tolist()
    assert ids != expected_ids(model, [sampled])
    for kwargs in ({"fps": 2}, {"videos_kwargs": {"fps": 2}}):
        error = await refusal(gateway, frames(TWO), mm_processor_kwargs=kwargs)
        assert error["message"].startswith("mm_processor_kwargs: fps cannot apply")


@in_module_loop
async def test_the_body_is_let_go_while_a_known_link_may_yet_be_downloaded(
    gateway, origin, monkeypatch
):
    bodies, held = [], []
    split, identify = SplitBody.__init__, Intake.identify

    def note_body(self, *arguments, **keywords):
        split(self, *arguments, **keywords)
        bodies.extend(map(weakref.ref, self.data_urls.values()))

    def note_held(self, files, *arguments):
        held.append((files[-1].download is not None, bodies[-1]() is not None))
        return identify(self, files, *arguments)

    monkeypatch.setattr(SplitBody, "__init__", note_body)
    monkeypatch.setattr(Intake, "identify", note_held)
    for _ in range(2):
        await tokens(gateway, video(SHORT), video(origin.url))
    assert held == [(False, False), (True, False)]


async def test_asking_for_every_frame_is_refused_where_the_family_has_a_limit(services, checkpoint):
    gateway = await services.gateway(
        checkpoint("internvl"), backend="none", allow_request_image_options=True
    )
    body = body_of(video(CLIP), video_kwargs={"num_frames": -1})
    refused = await gateway.http.post("/tokenize", json=body)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "media_io_kwargs.video")
    assert "greater than" in refused.text
