"""Files as cameras, phones, scanners and editors save them, through the real services."""

import asyncio
import base64
import random

import grpc
import numpy as np
import pytest
from PIL import Image, ImageOps

from mmstitch import Chat, Client, errors
from mmstitch import Image as Hashed
from mmstitch.v1 import tokenizer_pb2, tokenizer_pb2_grpc
from mmstitch.wire.prompts import prompt_to_proto
from tests.support import needs
from tests.support.pictures import (
    MANIFEST,
    SAMPLES,
    as_file,
    damaged_samples,
    decode,
    opened,
    png,
    png_over_white,
    read_header,
    sha256,
)
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import eventually

PUBLIC = {
    "Landscape_6.jpg": (1800, 1200),
    "Portrait_5.jpg": (1200, 1800),
    "Portrait_8.jpg": (1200, 1800),
    "s03n3p01.png": (3, 3),
} | {
    f"{name}.png": (32, 32)
    for name in (
        "basn0g02",
        "basn0g16",
        "basn4a16",
        "basi6a16",
        "tbbn3p08",
        "tbrn2c08",
        "tbwn0g16",
        "exif2c08",
    )
}


@pytest.fixture(scope="module")
def client(stack):
    with Client(stack.gateway) as client:
        yield client


@pytest.fixture(scope="module")
def check(stack, client, reference):
    """Both services, given the bytes, treat them as the reference treats the upright picture."""

    def check(data, size, expected, tolerance):
        pixels = decode(data, read_header(data))[..., :3]
        assert np.abs(pixels.astype(float) - expected).mean() <= tolerance
        prompt = prompt_to_proto(Chat.question("", 1))
        with grpc.insecure_channel(f"127.0.0.1:{stack.port + 2}") as channel:
            request = tokenizer_pb2.TokenizeRequest(prompt=prompt, images=[{"data": data}])
            tokenized = tokenizer_pb2_grpc.TokenizerServiceStub(channel).Tokenize(request).prompt
        assert (tokenized.images[0].size.width, tokenized.images[0].size.height) == size
        assert tokenized.token_ids == reference.token_ids("", [Image.new("RGB", size)])
        (embedding,) = client.prepare("", [data]).embeddings
        assert embedding.image_size == size
        plain = Image.fromarray(pixels)
        assert relative_error(embedding.numpy(), reference.embedding(plain)) < FLOAT32_PARITY

    return check


@pytest.mark.parametrize("name", MANIFEST)
def test_a_sample(check, client, name):
    sample, data = MANIFEST[name], (SAMPLES / name).read_bytes()
    if sample["expect"] == "ok":
        twin = np.asarray(Image.open(SAMPLES / sample["twin"]).convert("RGB"))
        check(data, (sample["width"], sample["height"]), twin, sample["tolerance"])
        return
    with pytest.raises(errors.InvalidImageError, match=r"image 2: .*(empty|cut short|not a JPEG)"):
        client.prepare("", [png(5, 5), data])
    assert client.lookup([Hashed(sha256=sha256(data))])[0].size is None


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_file(check, name):
    data = needs.third_party(f"images/public/{name}").read_bytes()
    if name.endswith(".png"):
        check(data, PUBLIC[name], png_over_white(data), tolerance=0.6)
    else:
        check(data, PUBLIC[name], np.asarray(ImageOps.exif_transpose(opened(data))), tolerance=0)


def test_a_200_megapixel_photo(client, reference):
    tags = Image.Exif()
    tags[274] = 6
    data = as_file(Image.new("RGB", (16320, 12240), (200, 200, 200)), "JPEG", exif=tags)
    (embedding,) = client.prepare("", [data]).embeddings
    assert embedding.image_size == (12240, 16320)
    small = Image.new("RGB", (120, 160), (200, 200, 200))
    assert relative_error(embedding.numpy(), reference.embedding(small)) < FLOAT32_PARITY


def test_a_strip_too_long_to_resize_within_bounds_is_refused(client):
    with pytest.raises(errors.LimitExceededError, match="--max-image-side"):
        client.prepare("", [as_file(Image.new("1", (50_000_000, 1)))])


async def test_a_broken_file_leaves_the_requests_beside_it_alone(tiny, services, tower, reference):
    client = (await services.gateway(tiny, backend="none")).client
    good, broken = [png(60, 40, seed) for seed in range(3)], png(60, 40, 9)[:-900]
    with tower.held():
        others = [asyncio.create_task(client.prepare("", [image])) for image in good]
        await eventually(lambda: tower.batches)
        with pytest.raises(errors.InvalidImageError, match="image 2"):
            await client.prepare("", [good[0], broken])
    for image, prepared in zip(good, await asyncio.gather(*others), strict=True):
        assert prepared.embeddings[0].sha256 == sha256(image)
        error = relative_error(prepared.embeddings[0].numpy(), reference.embedding(image))
        assert error < FLOAT32_PARITY


async def test_damaged_samples_never_give_a_server_error(tiny, services):
    gateway = await services.gateway(tiny, max_image_pixels=1_000_000)
    statuses = set()
    for data in damaged_samples(random.Random(1), 200):
        part = {"type": "image_url", "image_url": f"data:;base64,{base64.b64encode(data).decode()}"}
        body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1, "stream": True}
        response = await gateway.http.post("/v1/chat/completions", json=body)
        assert response.status_code == 400 or '"error"' not in response.text
        statuses.add(response.status_code)
    assert statuses == {200, 400}
