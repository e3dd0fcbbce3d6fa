"""The size limit of an image in a data URL."""

import base64
from urllib.parse import quote

import pytest

from mmstitch.errors import LimitExceededError
from mmstitch.settings import Limits
from mmstitch_gateway.frontends.http.image_urls import load_images

FORMS = {
    "padded": lambda data: base64.b64encode(data).decode(),
    "bare": lambda data: base64.b64encode(data).decode().rstrip("="),
    "wrapped": lambda data: base64.encodebytes(data).decode().replace("\n", "\r\n"),
    "escaped": lambda data: quote(base64.encodebytes(data), safe=""),
}


async def load(text, limit):
    url = f"data:image/png; name=a b; base64,{text}"
    (image,) = await load_images([url], None, Limits(max_image_bytes=limit))
    return image.data


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [999, 1000, 1001])
async def test_an_image_at_the_limit_is_taken_however_long_its_text(form, size):
    assert await load(FORMS[form](b"\xff" * size), size) == b"\xff" * size


@pytest.mark.parametrize("form", ["padded", "bare", "wrapped"])
@pytest.mark.parametrize("size", [999, 1000, 1001])
async def test_one_byte_more_is_refused_before_it_is_decoded(form, size):
    undecodable = FORMS[form](b"\xff" * size).replace("/", "!")
    with pytest.raises(LimitExceededError, match=f"image 1: {size} bytes .*--max-image-bytes"):
        await load(undecodable, size - 1)
