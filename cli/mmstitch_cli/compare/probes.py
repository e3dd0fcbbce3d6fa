"""The requests that are compared when no file is given. Few, since a tower on a CPU is slow."""

import io
from collections.abc import Iterator

import pybase64
from PIL import Image, ImageDraw

from mmstitch_cli.bench.photos import photo
from mmstitch_cli.compare.cases import Case, JsonObject, image_part

# What tokenizers are known to split differently: digits after blank lines, capitals, other scripts.
_AWKWARD_TEXT = (
    "  Go on with this list:\n\n1. Add  12,345.67\n\n2. DON'T stop\r\n   3.\tcafé, 你好, مرحبا, 🙂 "
)
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Today's weather in a city, in °C.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}
_DESCRIBE = "Describe this picture."


def probes() -> Iterator[Case]:
    """The same on every run. The later ones reuse pictures, so four are encoded in all."""
    wide = _drawing(1280, 720, "PNG")
    tall = _drawing(333, 901, "PNG")
    small = _drawing(48, 32, "PNG")
    large = _drawing(4000, 3000, "JPEG")

    yield _probe("a question", _user("What is the capital of France?"))
    yield _probe("awkward text", _user(_AWKWARD_TEXT))
    yield _probe("tools", _user("What is the weather in Zürich?"), tools=[_TOOL])
    yield _probe("a 1280x720 PNG", _user(wide, _DESCRIBE))
    yield _probe("a 333x901 PNG", _user(tall, _DESCRIBE))
    yield _probe("a 48x32 PNG", _user(small, _DESCRIBE))
    yield _probe("a 12 MP JPEG", _user(large, _DESCRIBE))
    yield _probe("two images", _user("Here is one:", tall, "And one more:", wide, "Compare them."))
    yield _probe(
        "a conversation",
        {"role": "system", "content": "Answer in one sentence."},
        _user(wide, "What shapes are there?"),
        {"role": "assistant", "content": "A circle and a square."},
        _user("What colours are they?"),
    )


def _probe(name: str, *messages: JsonObject, **fields: object) -> Case:
    return Case(name, {"messages": list(messages), **fields})


def _user(*parts: str | JsonObject) -> JsonObject:
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def _drawing(width: int, height: int, file_format: str) -> JsonObject:
    """Shapes and a word, which give a model something to be sure of.

    A JPEG has a photo's texture behind them, and so a photo's size and cost.
    """
    image = Image.new("RGB", (width, height), "white")
    if file_format == "JPEG":
        image = Image.blend(image, Image.open(io.BytesIO(photo(0, width, height))), 0.6)
    unit = min(width, height) / 8
    draw = ImageDraw.Draw(image)
    draw.circle((width * 0.3, height * 0.3), 1.5 * unit, "red")
    left, top = width * 0.6, height * 0.35
    draw.rectangle((left, top, left + 2.5 * unit, top + 2.5 * unit), "blue")
    draw.text((width * 0.1, height * 0.75), "OPEN 24", "black", font_size=1.5 * unit)

    file = io.BytesIO()
    image.save(file, file_format, quality=90)
    encoded = pybase64.b64encode_as_string(file.getvalue())
    return image_part(f"data:image/{file_format.lower()};base64,{encoded}")
