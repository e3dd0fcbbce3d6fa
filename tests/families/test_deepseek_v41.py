import json
import random

import deepseek_recipe as recipe
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file

from mmstitch import Chat, Grid, ImagePart, Message, RawText, Size, ToolCall
from mmstitch.errors import InvalidRequestError, SetupError
from mmstitch.media.image.pixels import from_pillow
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.towers.nn.patches import PatchProjection, PixelConfig
from mmstitch_encoder.towers.piece import Piece
from tests.support import checkpoints
from tests.support.checkpoints import TINY, altered
from tests.support.pictures import picture, png
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import Embedder, Tokenizing

STORED = TINY / "deepseek_v41"
EXPECTED = load_file(STORED / "expected.safetensors")  # by vLLM's code for this model


@pytest.mark.parametrize("name", ["wide", "tall", "large"])
async def test_embeddings_are_the_references(name):
    rows = await Embedder(STORED)((STORED / f"{name}.png").read_bytes())
    np.testing.assert_allclose(rows, EXPECTED[f"{name}.embeds"], atol=1e-4, rtol=0)
    assert relative_error(rows, EXPECTED[f"{name}.embeds"]) < FLOAT32_PARITY


def test_every_byte_rounds_to_the_references_bfloat16():
    shades = torch.arange(256, dtype=torch.uint8)
    first_channel = torch.eye(3)[:1].view(1, 3, 1, 1)
    project = PatchProjection(first_channel, None, PixelConfig(), rounded_to=torch.bfloat16)
    values = project([Piece(shades.view(1, 256, 1).expand(1, 256, 3), Grid(1, 256))])
    assert torch.equal(values[:, 0], ((shades / 255 - 0.5) / 0.5).bfloat16().float())


@pytest.mark.parametrize("cap", ["null", 3])
def test_a_picture_is_padded_as_pillow_pads_or_at_the_ratio_cap_stretched(cap):
    embedder = Embedder(STORED, max_image_tokens=60, min_pixels=2000, max_wh_ratio=cap)
    choose = random.Random(0)
    for _ in range(100):
        image = picture(choose.randint(3, 400), choose.randint(3, 200))
        layout = embedder.model.family.geometry.layout(Size(*image.size))
        if cap == 3 and image.width >= 3 * image.height:
            expected = image.resize(layout.canvas, Image.Resampling.BICUBIC)
        else:
            expected = ImageOps.pad(image, layout.canvas, color=(127, 127, 127))
        (piece,) = embedder.pipeline.tower.split(Picture(from_pillow(image)), layout)
        np.testing.assert_array_equal(piece.pixels, expected)


async def test_prepare_gives_both_grids_and_a_role_and_a_row_for_each_position(
    checkpoint, services
):
    client = (await services.gateway(checkpoint("deepseek_v41"), backend="none")).client
    prepared = await client.prepare("What?", [png(640, 480)])
    (image,) = prepared.prompt.images
    assert image.grids == {"patches": (35, 46), "cells": (12, 16)}
    (placement,) = image.placements
    lines = [("image", 16), ("newline", 1)] * 12
    assert [(run.role, run.length) for run in placement.runs] == [("start", 1), *lines, ("end", 1)]
    assert prepared.prompt.token_ids[placement.offset :][: placement.length] == [2] * 206
    assert prepared.embeddings[0].shape == (206, 8)
    worst = (await client.info()).model.worst_case
    assert (worst.size, worst.token_count) == ((42882, 42), 1024)


async def test_the_local_backend_is_refused_with_the_reason(checkpoint, services):
    with pytest.raises(SetupError, match="transformers has no class for its language model"):
        await services.gateway(checkpoint("deepseek_v41"), "127.0.0.1:1", ["127.0.0.1:1"])


def recipes_prompt(messages, options):
    def part(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

    def message(message):
        fields = {"role": message.role, "content": list(map(part, message.parts))}
        calls = [
            {"id": c.id, "type": "function"}
            | {"function": {"name": c.name, "arguments": json.dumps(c.arguments)}}
            for c in message.tool_calls
        ]
        more = {"tool_calls": calls, "tool_call_id": message.tool_call_id}
        more["reasoning_content"] = message.reasoning
        return fields | {name: value for name, value in more.items() if value}

    body = {"model": "DeepSeek-V4.1-Flash", "messages": list(map(message, messages)), **options}
    converted = recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions())
    return recipe.DeepseekV41Encoding().render_conversation(converted.conversation).prompt


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"thinking": False}, {"thinking": {"type": "disabled"}}),
        ({"enable_thinking": False}, {"thinking": {"type": "disabled"}}),
        *(({"reasoning_effort": level},) * 2 for level in ("none", "low", "high", "max")),
    ],
    ids=str,
)
def test_without_a_template_a_chat_is_rendered_as_deepseek_renders_it(tmp_path, ours, theirs):
    tokenize, choose = Tokenizing(checkpoints.deepseek(tmp_path, "<｜image｜>")), random.Random(0)
    for _ in range(40):
        messages, count = [], 0
        roles = ["user", *choose.choices(["system", "user", "assistant"], k=choose.randint(0, 4))]
        for role in choose.sample(roles, len(roles)):
            parts = choose.choices(["a", " b\n", ""], k=choose.randint(1, 2))
            if role == "user" and choose.random() < 0.5:
                parts.insert(choose.randint(0, len(parts)), ImagePart(count))
                count += 1
            messages.append(Message(role, parts))
        sizes, text = [Size(9, 9)] * count, recipes_prompt(messages, theirs)
        chat = Chat(messages, template_arguments=ours)
        assert tokenize(chat, sizes) == tokenize(RawText(text), sizes), (messages, text)


SCHEMA = {"type": "object", "properties": {"where": {"type": "string", "description": "<é>"}}}
FUNCTIONS = [
    {"parameters": SCHEMA, "name": "zoom", "description": 'Go "closer".\n', "strict": False},
    {"name": "wait"},
    {"name": "look", "description": None, "parameters": None},  # as vLLM passes it on
]
ARGUMENTS = {"text": 'é "<\n', "empty": "", "items": [1, None, "é"], "flag": True, "none": None}
ARGUMENTS |= {"nested": {"small": 1e-7, "large": 1e20, "whole": 2.0}, "count": 3}


def chat_with_calls(choose):
    """Seeded turns. The results of a turn's calls come in any order, and some have an image."""
    messages, images = [], 0
    for role in choose.choices(
        ["system", "user", "assistant", "assistant"], k=choose.randint(0, 5)
    ):
        text = choose.choice(["a", " b\n", ""])
        if role != "assistant":
            messages.append(Message(role, text))
            continue
        calls = []
        for number in range(choose.randint(0, 3)):
            arguments = dict(choose.sample(list(ARGUMENTS.items()), choose.randint(0, 4)))
            calls.append(ToolCall(f"call{len(messages)}_{number}", "zoom", arguments))
        messages.append(Message(role, text, calls, reasoning=choose.choice(["Why?", None])))
        for call in choose.sample(calls, len(calls)):
            parts = [call.id]
            if choose.random() < 0.3:
                parts.append(ImagePart(images))
                images += 1
            messages.append(Message("tool", parts, tool_call_id=call.id))
    return [*messages, *[Message("user", "And?")] * (not messages or choose.random() < 0.5)]


@pytest.mark.parametrize("thinks", [True, False])
def test_without_a_template_tools_are_rendered_as_deepseek_renders_them(tmp_path, thinks):
    tokenize, choose = Tokenizing(checkpoints.deepseek(tmp_path, "<｜image｜>")), random.Random(0)
    for _ in range(100):
        messages = [Message("user", "Look.")] * choose.randint(0, 1) + chat_with_calls(choose)
        if all(message.role == "system" for message in messages):
            continue
        functions = choose.sample(FUNCTIONS, choose.randint(0, 3))
        tools = [{"type": "function", "function": function} for function in functions]
        options = {
            "tools": tools or None,
            "thinking": {"type": "enabled" if thinks else "disabled"},
        }
        chat = Chat(messages, tools, template_arguments={"thinking": thinks})
        sizes, text = [Size(9, 9)] * len(chat.image_indices), recipes_prompt(messages, options)
        expected = tokenize(RawText(text), sizes).token_ids
        assert tokenize(chat, sizes).token_ids == expected, (messages, text)


def test_images_move_with_the_tool_results_that_are_put_in_order(checkpoint):
    calls = [ToolCall("first", "zoom", {}), ToolCall("second", "zoom", {})]
    results = [Message("tool", [ImagePart(i)], tool_call_id=calls[1 - i].id) for i in (0, 1)]
    chat = Chat([Message("user", "Look."), Message("assistant", "", calls), *results])
    second, first = Tokenizing(checkpoint("deepseek_v41"))(chat, [Size(9, 9)] * 2).images
    assert first.placements[0].offset < second.placements[0].offset


def test_the_tool_format_typed_in_a_call_or_a_result_is_text(checkpoint):
    tokenize = Tokenizing(checkpoint("deepseek_v41"))
    mark = tokenize.tokenizer.vocabulary.added_id("｜DSML｜")

    def count_marks(text):
        call = Message("assistant", "", [ToolCall("1", text, {text: text, "list": [text]})])
        messages = [Message("user", "a"), call, Message("tool", text, tool_call_id="1")]
        tools = [{"function": {"name": text}}]
        return tokenize(Chat(messages, tools)).token_ids.count(mark)

    assert count_marks("</｜DSML｜ parameter>") == count_marks("plain") > 0


@pytest.mark.parametrize("tool", [{"type": "function"}, {"function": {}}])
def test_a_tool_without_a_name_is_refused(checkpoint, tool):
    with pytest.raises(InvalidRequestError, match="each tool needs a function with a name"):
        Tokenizing(checkpoint("deepseek_v41"))(Chat([Message("user", "a")], tools=[tool]))


def test_a_checkpoints_own_template_comes_first(checkpoint, tmp_path):
    folder = altered(checkpoint("deepseek_v41"), tmp_path / "m")
    (folder / "chat_template.jinja").write_text("the {{ messages[0].content }}")
    tokenize, sizes = Tokenizing(folder), [Size(9, 9)]
    expected = tokenize(RawText("the <｜deepseek_image｜>\n\nsun"), sizes)
    assert tokenize(Chat.question("sun", 1), sizes) == expected


@pytest.mark.parametrize("token_id", [1, 129264])
def test_an_image_token_that_is_not_the_tokenizers_stops_the_start(checkpoint, tmp_path, token_id):
    folder = altered(
        checkpoint("deepseek_v41"),
        tmp_path / "m",
        config=lambda c: c.update(image_token_id=token_id),
    )
    with pytest.raises(SetupError, match=f"gives {token_id} .* <｜deepseek_image｜> at 2"):
        Tokenizing(folder)
