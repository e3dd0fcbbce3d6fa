"""Data URLs are cut out of a body before it is parsed, and decoded in steps."""

import base64
import json
import random
import tracemalloc
from urllib.parse import quote, unquote_to_bytes

import pytest

from mmstitch.errors import InvalidImageError, LimitExceededError
from mmstitch_gateway.frontends.http import data_urls
from mmstitch_gateway.frontends.http.bodies import SplitBody
from mmstitch_gateway.frontends.http.data_urls import DataUrl
from mmstitch_gateway.frontends.http.frame_lists import pack_frame_list
from mmstitch_gateway.frontends.http.video_kwargs import VideoKwargs
from tests.support import harmful
from tests.support.media_kinds import images
from tests.support.pictures import data_url, png
from tests.support.stand_in import StandIn

FORMS = {
    "padded": lambda data: base64.b64encode(data).decode(),
    "bare": lambda data: base64.b64encode(data).decode().rstrip("="),
    "url-safe": lambda data: base64.urlsafe_b64encode(data).decode(),
    "wrapped": lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
    "escaped": lambda data: quote(base64.encodebytes(data), safe=""),
}
# As PHP, Gson and .NET write a JSON string.
JSON_ESCAPES = {"/": "\\/", "=": "\\u003d", "+": "\\u002B"}


def load(text, limit):
    return DataUrl.of(f"data:image/png; name=a b; base64,{text}").decode(images(max_bytes=limit))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [999, 1000, 1001])
def test_an_image_at_the_limit_is_taken_however_long_its_text_and_one_byte_more_is_not(form, size):
    assert load(FORMS[form](b"\xff" * size), size) == b"\xff" * size
    with pytest.raises(LimitExceededError, match="--max-image-bytes"):
        load(FORMS[form](b"\xff" * size), size - 1)


def test_any_spelling_gives_the_file_wherever_the_steps_cut_it(monkeypatch):
    choose = random.Random(0)
    for _ in range(300):
        monkeypatch.setattr(data_urls, "_STEP_BYTES", choose.randint(40, 70))
        file = choose.randbytes(choose.randint(1, 200))
        text = json.dumps("data:image/png;base64," + choose.choice(list(FORMS.values()))(file))
        text = text.translate(str.maketrans(dict(choose.sample(list(JSON_ESCAPES.items()), 2))))
        (url,) = SplitBody(bytearray(text.encode()), 999).data_urls.values()
        assert url.decode(images(max_bytes=200)) == file


@pytest.mark.parametrize("form", ["padded", "wrapped"])
@pytest.mark.parametrize("codecs", ["codecs=vp8,opus", ' codecs="avc1.42E01E, mp4a.40.2"'])
def test_a_browsers_list_of_codecs_does_not_end_the_header(codecs, form):
    file = bytes(range(99))
    url = DataUrl.of(f"data:video/webm;{codecs};base64,{FORMS[form](file)}")
    assert url.decode(images()) == file


def test_a_list_gives_its_files_wherever_the_steps_cut_it(monkeypatch):
    choose = random.Random(2)
    for _ in range(200):
        monkeypatch.setattr(data_urls, "_STEP_BYTES", choose.randint(30, 70))
        files = [choose.randbytes(choose.randint(0, 90)) for _ in range(choose.randint(1, 5))]
        text = ",".join(map(choose.choice(list(FORMS.values())), files))
        assert list(DataUrl.of(f"data:video/jpeg;base64,{text}").decode_list(images())) == files


def test_without_base64_the_escapes_are_read_as_the_standard_library_reads_them(monkeypatch):
    choose = random.Random(1)
    for _ in range(500):
        monkeypatch.setattr(data_urls, "_STEP_BYTES", choose.randint(14, 30))
        text = "".join(choose.choices(["%", "=", "4", "a", "z", "_", " ", "\n", "\r", "\\"], k=60))
        assert DataUrl.of("data:," + text).decode(images(max_bytes=99)) == unquote_to_bytes(text)


@pytest.mark.parametrize("text", ["data:;base64,a!bc", "data:;base64,abcde", "data:abcd"])
def test_a_broken_url_is_a_client_error(text):
    with pytest.raises(InvalidImageError, match="its data URL"):
        DataUrl.of(text).decode(images(max_bytes=99))


def test_a_url_full_of_escapes_takes_less_memory_than_its_own_text():
    url = DataUrl.of(harmful.escaped_data_url(1_000_000))
    tracemalloc.start()
    file = url.decode(images(max_bytes=2**26))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (file, peak < len(url.text)) == (bytes(750_000), True)


def test_a_frame_list_takes_less_memory_than_its_own_text():
    url = DataUrl.of("data:video/jpeg;base64," + ",".join([FORMS["padded"](bytes(10**5))] * 80))
    tracemalloc.start()
    video = pack_frame_list(url, VideoKwargs(), images(), images())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 80 * 10**5 < len(video.data) <= peak < len(url.text)


def test_the_parser_is_not_given_the_images():
    body = json.dumps({"a": [data_url(bytes(10**6))] * 3, "b": 'say "data:,x"'}).encode()
    assert len(SplitBody(bytearray(body), 1000).json()) < 200


async def test_a_text_that_starts_like_a_data_url_stays_text(services, tiny, reference):
    server, image = StandIn(tiny), png(20, 9)
    await services.enter_async_context(server.running())
    gateway = await services.gateway(tiny, backend="vllm", backend_url=[server.url])
    for text in ["data: 1, 2, 3", 'data: "quoted" \\', "DATA:é\n", data_url(b"abc")]:
        parts = [
            {"type": "image_url", "image_url": data_url(image)},
            {"type": "text", "text": text},
        ]
        body = {"messages": [{"role": "user", "content": parts}], "stop": [text]}
        assert (await gateway.http.post("/v1/chat/completions", json=body)).status_code == 200
        assert server.generated[-1]["token_ids"] == reference.token_ids(text, [image])
        assert server.rendered[-1]["stop"] == [text]
