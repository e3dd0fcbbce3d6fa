"""What is particular to Gemma 3, judged by transformers."""

import random

import numpy as np
import pytest
from tokenizers import Tokenizer

from mmstitch import Chat, ImagePart, Message, RawText, Sampling, Size, TokenIds
from mmstitch.errors import InvalidRequestError
from mmstitch.models.families.gemma3 import crop_boxes
from mmstitch_gateway.backends.local import backend
from tests.support.pictures import png
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.services import Embedder, Tokenizing, open_model

PAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
IMAGES = [png(90, 40), png(30, 31)]
CHAT = Chat([Message("user", [ImagePart(0), "Compare", ImagePart(1), "the two images."])])


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("gemma3")


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.mark.parametrize("options", [{}, PAN], ids=["whole", "pan and scan"])
def test_text_beside_an_image_merges_with_the_images_own_in_each_form(folder, reference, options):
    tokenize, choose = Tokenizing(folder, **options), random.Random(0)
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json"))
    words = ["", "\n", "\n\n", "\n" * 6, " ", "the", "T", "é"]
    for _ in range(60):
        a, b, c = ("".join(choose.choices(words, k=2)) for _ in range(3))
        chat = Chat([Message("user", [a, ImagePart(0), b, ImagePart(1), c])])
        expected, text = reference.token_ids(chat, IMAGES, **options), reference.text(chat)
        ids = vocabulary.encode(text, add_special_tokens=False).ids
        for prompt in (chat, RawText(text), TokenIds(ids)):
            assert tokenize(prompt, IMAGES).token_ids == expected, prompt


def test_a_control_token_spelled_out_beside_a_placeholder_stays_text(folder):
    tokenize = Tokenizing(folder)
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json"))
    typed = [i for part in ("<end_of", "_turn>") for i in vocabulary.encode(part).ids[1:]]
    ids = tokenize(TokenIds([*typed, vocabulary.token_to_id("<start_of_image>")]), IMAGES[:1])
    assert vocabulary.decode(ids.token_ids) == "<end_of_turn>\n\n\n\n"


def test_an_image_that_is_expanded_already_is_refused(folder):
    tokenize = Tokenizing(folder)
    with pytest.raises(InvalidRequestError, match="expanded already"):
        tokenize(TokenIds(tokenize(CHAT, IMAGES).token_ids), IMAGES)


def test_the_default_pan_and_scan_cuts_the_references_crops(folder, reference):
    geometry, choose = open_model(folder, do_pan_and_scan=True).family.geometry, random.Random(0)
    for _ in range(3000):
        size = Size(*(int(100 * 50 ** choose.random()) for _ in range(2)))
        pixels = np.broadcast_to(0, (3, size.height, size.width))
        crops = reference.processor.image_processor.pan_and_scan(pixels, 256, 4, 1.2)
        boxes = crop_boxes(geometry.layout(size))
        ours = [(bottom - top, right - left) for left, top, right, bottom in boxes]
        assert ours == [crop.shape[1:] for crop in crops], size


async def test_with_pan_and_scan_the_rows_are_the_references(folder, reference):
    embed = Embedder(folder, **PAN)
    for size, views in [((64, 64), 1), ((91, 40), 3), ((25, 301), 5), ((500, 19), 1)]:
        rows, expected = await embed(png(*size)), reference.embedding(png(*size), **PAN)
        assert len(rows) == 16 * views
        assert relative_error(rows, expected) < FLOAT32_PARITY


async def test_the_answer_shows_a_causal_mask_inside_an_image(
    folder, reference, services, monkeypatch
):
    options = {"image_options": {name: str(value) for name, value in PAN.items()}}
    tokenizer = await services.tokenizer(folder, **options)
    encoder = await services.encoder(folder, **options)
    gateway = await services.gateway(folder, tokenizer.address, [encoder.address], **options)
    expected, _ = reference.greedy(CHAT, IMAGES, 12, **PAN)
    assert (await gateway.client.generate(CHAT, IMAGES, Sampling(12))).token_ids == expected

    def causal(model, prepared, placed=backend.placed):
        for _, run in prepared.prompt.runs:
            assert run.bidirectional
            object.__setattr__(run, "bidirectional", False)
        return placed(model, prepared)

    monkeypatch.setattr(backend, "placed", causal)
    assert (await gateway.client.generate(CHAT, IMAGES, Sampling(12))).token_ids != expected
