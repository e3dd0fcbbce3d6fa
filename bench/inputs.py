"""Screenshots, and requests that are built before the clock starts."""

import http.client
import json
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from mmstitch import Size
from tests.support.pictures import as_file

CHAT = "/v1/chat/completions"
QUESTION = "What is in this picture?"
FULL_HD = Size(1920, 1080)


def screenshot(seed: int, edit: int = 0, size: Size = FULL_HD) -> bytes:
    """A PNG, full of marks like text. An edit changes a box of 200x60 pixels."""
    marks = np.random.default_rng(seed).random((size.height // 2, size.width // 2)) < 0.15
    marks[np.arange(len(marks)) % 10 > 5] = False
    if edit:
        marks[30:60, 40:140] = np.random.default_rng([seed, edit]).random((30, 100)) < 0.5
    page = Image.fromarray(np.where(marks, 30, 250).astype(np.uint8))
    return as_file(page.resize(size).convert("RGB"), compress_level=6)


def chat_body(messages: list[Any], **fields: Any) -> bytes:
    return json.dumps({"messages": messages, "max_tokens": 1, "temperature": 0, **fields}).encode()


def post(url: str, body: bytes) -> Any:
    """Not with httpx, whose own cost grows with the square of a large body."""
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.request("POST", parts.path, body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise SystemExit(f"{url}: {response.status} {response.read()[:500]!r}")
        return json.load(response)
