"""Messages and Responses requests as agents write them, and what they are made of."""

import base64

from tests.support.pictures import data_url, png

# In whole Qwen cells, so that nothing is resized.
WIDE, TALL = png(88, 40), png(32, 72)
SCHEMA = {
    "properties": {"input": {"enum": ["red"]}},
    "required": ["input"],
    "additionalProperties": False,
    "type": "object",
}
ANTHROPIC_TOOL = {"name": "paint", "description": "Paints.", "input_schema": SCHEMA}
FUNCTION_TOOL = {"type": "function", "name": "paint", "parameters": SCHEMA}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def turn(role, *content):
    return {"role": role, "content": list(content)}


def image_block(image):
    data = base64.b64encode(image).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def input_image(image):
    return {"type": "input_image", "image_url": data_url(image), "detail": "auto"}


def _tool_use(call_id, **arguments):
    return {"type": "tool_use", "id": call_id, "name": "paint", "input": arguments}


def _tool_change(kind, **tool):
    return {"type": f"tool_{kind}", "tool": tool}


# It has every kind of block.
AGENTS_MESSAGES = {
    "system": [text("x-anthropic-billing-header: cch=1\nGone."), text("Be "), text("brief.")],
    "tools": [
        ANTHROPIC_TOOL | {"strict": False, "cache_control": {"type": "ephemeral"}},
        {"name": "old", "input_schema": {}},
        {"name": "late", "input_schema": {"properties": {}}, "defer_loading": True},
    ],
    "messages": [
        turn("user", image_block(WIDE), text("Paint it."), text("")),
        turn(
            "assistant",
            {"type": "thinking", "thinking": "Hm.", "signature": "s"},
            {"type": "redacted_thinking", "data": "c2VjcmV0"},
            text("Well."),
            _tool_use("call00001", z="é", data="data:text"),
            _tool_use("call00002"),
        ),
        turn(
            "user",
            text("And?"),
            {"type": "tool_result", "tool_use_id": "call00001", "content": "No.", "is_error": True},
            {
                "type": "tool_result",
                "tool_use_id": "call00002",
                "content": [text("One."), image_block(TALL), text("Two.")],
            },
        ),
        turn(
            "system",
            text("A reminder."),
            _tool_change("removal", type="tool_reference", name="old"),
            _tool_change("addition", type="tool_reference", name="late"),
            _tool_change(
                "addition", type="tool_definition", definition={"name": "new", "input_schema": {}}
            ),
        ),
        turn("user", {"type": "image", "source": {"type": "url", "url": data_url(WIDE)}}),
    ],
}

# It has every kind of item.
AGENTS_RESPONSES = {
    "instructions": "Be brief.",
    "tools": [
        FUNCTION_TOOL | {"strict": False},
        {"type": "custom", "name": "patch", "description": "Patches."},
        {"type": "web_search"},
        {
            "type": "namespace",
            "name": "files",
            "description": "Files.",
            "tools": [{"type": "function", "name": "read", "parameters": {"type": "object"}}],
        },
    ],
    "input": [
        {"role": "developer", "content": "Be kind."},
        turn("user", input_image(WIDE), text("Paint it.", "input_text")) | {"type": "message"},
        {"type": "reasoning", "summary": [], "content": [text("Hm.", "reasoning_text")]},
        turn("assistant", text("Well.", "output_text")) | {"type": "message"},
        {"type": "function_call", "call_id": "call00001", "name": "paint", "arguments": '{"z": 1}'},
        {
            "type": "function_call",
            "call_id": "call00002",
            "namespace": "files",
            "name": "read",
            "arguments": '{"path": "a',
        },
        {"type": "custom_tool_call", "call_id": "call00003", "name": "patch", "input": "+ é"},
        {"type": "function_call_output", "call_id": "call00001", "output": "No."},
        {
            "type": "function_call_output",
            "call_id": "call00002",
            "output": [text("One.", "input_text"), text("Two.", "input_text")],
        },
        {
            "type": "function_call_output",
            "call_id": "call00003",
            "output": [text("See:", "input_text"), input_image(TALL)],
        },
        {"type": "reasoning", "summary": [text("In short.", "summary_text")]},
        {"role": "assistant", "content": "Done."},
        {"role": "assistant", "content": "Really."},
        {"role": "user", "content": "And?"},
    ],
}
