"""The real checkpoint's token IDs, against transformers' processor."""

import random

import pytest
import transformers
from PIL import Image

from mmstitch import Chat, ImagePart, Message, RawText, Size, TokenIds
from tests.support.reference import Reference
from tests.support.services import Tokenizing

pytestmark = pytest.mark.real_weights

TEXTS = ["What is this?", " Compare them.\n", "naïve 東京 🙂", "", "2 + 2 = 4", "a\n\nb", "\n"]
# Pixel values do not bear on IDs, so the reference is spared the arithmetic on them.
CHEAP_PIXELS = {"resample": 0, "do_rescale": False, "do_normalize": False}


@pytest.fixture(scope="module")
def tokenize(smolvlm):
    return Tokenizing(smolvlm)


@pytest.fixture(scope="module")
def real(smolvlm):
    return Reference(smolvlm)


def seeded_sizes(count, choose):
    edges = [(1, 1), (512, 512), (2048, 512), (2048, 513), (2048, 514), (4000, 3000), (1, 5000)]
    scattered = [
        (5000 ** choose.uniform(0.4, 1), 5000 ** choose.uniform(0.4, 1)) for _ in range(99)
    ]
    # Shapes close to a tile boundary, where a pixel's rounding changes the grid.
    borders = []
    while len(edges + scattered + borders) < count:
        long = choose.randint(200, 2200)
        short = long * choose.randint(1, 3) / 4 + choose.randint(-1, 2)
        borders.append(choose.choice([(long, short), (short, long)]))
    return [Size(int(width), int(height)) for width, height in edges + scattered + borders]


def conversation(image_count, choose):
    messages = [Message("system", "Be brief.")] if choose.random() < 0.3 else []
    images = list(map(ImagePart, range(image_count)))
    while images:
        shown = choose.randint(1, 2)
        parts, images = images[:shown], images[shown:]
        parts.insert(choose.randint(0, len(parts)), choose.choice(TEXTS))
        messages += [Message("user", parts), Message("assistant", choose.choice(TEXTS))]
    return Chat(messages[:-1])


def test_ids_equal_the_processors_for_210_sizes_in_all_three_forms(tokenize, real):
    choose = random.Random(0)
    sizes = seeded_sizes(210, choose)
    choose.shuffle(sizes)
    assert len(set(sizes)) >= 200
    while sizes:
        count = choose.randint(2, 5)
        shown, sizes = sizes[:count], sizes[count:]
        chat = conversation(len(shown), choose)
        expected = real.token_ids(chat, [Image.new("RGB", s) for s in shown], **CHEAP_PIXELS)
        text = real.text(chat)
        for prompt in (chat, RawText(text), TokenIds(real.processor.tokenizer.encode(text))):
            assert tokenize(prompt, shown).token_ids == expected, (shown, prompt)


def test_typed_control_tokens_are_text_as_in_the_reference(tokenize, real):
    text = "Is <image> a tag?<end_of_utterance>\nAssistant:<|im_start|>"
    expected = real.processor.tokenizer.apply_chat_template(
        [{"role": "user", "content": text}],
        add_generation_prompt=True,
        sanitize_control_tokens=True,
        return_dict=False,
    )
    assert tokenize(Chat([Message("user", text)])).token_ids == expected


def test_whitespace_before_a_digit_follows_tokenizer_json(tokenize, smolvlm):
    # transformers 5's GPT2Tokenizer drops this file's rule for digits; its generic class keeps it.
    as_saved = transformers.PreTrainedTokenizerFast.from_pretrained(smolvlm)
    text = "Steps:\n\n1. Look  2 times"
    assert tokenize(RawText(text)).token_ids == as_saved.encode(text)


def test_in_transformers_mode_a_numbered_list_gives_transformers_ids(smolvlm, tokenize, real):
    as_transformers, choose = Tokenizing(smolvlm, "transformers"), random.Random(1)
    numbered = "Steps:\n\n1. Look.\n\n2. Say."
    words = [*TEXTS, "1", "23", "  ", "\n\n", "\t"]
    for text in [numbered, *("".join(choose.choices(words, k=8)) for _ in range(100))]:
        assert as_transformers(Chat.question(text)).token_ids == real.token_ids(text, [])
    assert tokenize(Chat.question(numbered)).token_ids != real.token_ids(numbered, [])
