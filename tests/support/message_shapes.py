"""Messages as agents and libraries write them, each beside its clean form."""

from tests.support.pictures import data_url, png

URL = data_url(png(20, 9))
IMAGE = {"type": "image_url", "image_url": {"url": URL}}


def text(words):
    return {"type": "text", "text": words}


def turn(role, *parts):
    return {"role": role, "content": list(parts)}


def asking(*parts):
    return [turn("user", *parts)]


def after_call(arguments, **fields):
    call = {"id": "call00001", "type": "function"} | fields
    call["function"] = {"name": "read", "arguments": arguments}
    return [
        {"role": "user", "content": "Read it."},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "content": "Done."},
    ]


def system(content):
    return {"role": "system", "content": content}


WHAT = text("What?")
SHAPES = {
    "arguments cut off": (after_call('{"path": "a'), after_call("{}")),
    "blank arguments": (after_call(" \n"), after_call("{}")),
    "null arguments": (after_call(None), after_call("{}")),
    "arguments that are a list": (after_call("[1]"), after_call("{}")),
    "null type": (after_call('{"a": 1}', type=None), after_call('{"a": 1}')),
    "null id": (after_call('{"a": 1}', id=None), after_call('{"a": 1}', id="")),
    "half an emoji in arguments": (after_call(r'{"a": "\ud83d"}'), after_call('{"a": "\ufffd"}')),
    "half an emoji": (asking(text("cut \ud83d")), asking(text("cut \ufffd"))),
    "halves among whole ones": (
        asking(text("\ude00\U0001f600\ud83d\\ud83d")),
        asking(text("\ufffd\U0001f600\ufffd\\ud83d")),
    ),
    "a bare string": (asking(IMAGE, "What?"), asking(IMAGE, WHAT)),
    "an image without a type": (asking({"image_url": URL}, WHAT), asking(IMAGE, WHAT)),
    "input parts": (
        asking({"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}),
        asking(IMAGE, WHAT),
    ),
    "thinking and output": (
        [
            *asking(WHAT),
            turn(
                "assistant",
                {"type": "thinking", "thinking": "Hm."},
                text("No.") | {"type": "output_text"},
            ),
            *asking(WHAT),
        ],
        [*asking(WHAT), turn("assistant", text("Hm."), text("No.")), *asking(WHAT)],
    ),
    "a reference to a tool, which the template passes over": (
        [*after_call("{}")[:2], turn("tool", {"type": "tool_reference", "name": "read"})],
        [*after_call("{}")[:2], turn("tool", text(""))],
    ),
    "null text": (asking(text(None), WHAT), asking(WHAT)),
    "a later developer turn": (
        [system("One."), *asking(IMAGE, WHAT), turn("developer", text("Two."), text("Three."))],
        [system("One.\n\nTwo.\nThree."), *asking(IMAGE, WHAT)],
    ),
    "a billing header": (
        [system("x-anthropic-billing-header: cch=1\nBe brief."), *asking(WHAT)],
        [system("Be brief."), *asking(WHAT)],
    ),
}

HARMLESS_KEYS = ["id", "timestamp", "index", "status", "metadata", "cache_control", "x-é", ""]
HARMLESS_VALUES = [None, 1, "a", [], {"a": [1]}, True]
# The template prints these objects as they are, so a key in one is part of the prompt.
PRINTED = ("input", "input_schema", "parameters")


def with_harmless_keys(value, choose):
    """A request, or a part of one, with more keys in each of its objects."""
    if isinstance(value, list):
        return [with_harmless_keys(item, choose) for item in value]
    if not isinstance(value, dict):
        return value
    more = {key: choose.choice(HARMLESS_VALUES) for key in choose.sample(HARMLESS_KEYS, 3)}
    for key, inner in value.items():
        is_printed = key in PRINTED and isinstance(inner, dict)
        more[key] = inner if is_printed else with_harmless_keys(inner, choose)
    return more
