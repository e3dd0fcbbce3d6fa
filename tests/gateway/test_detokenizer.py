import random

import pytest

from mmstitch_gateway.backends.local.detokenizer import Detokenizer
from tests.support.vocabularies import byte_level_tokenizer, sentencepiece_tokenizer

TOKENIZER = byte_level_tokenizer(["<s>"])


def stream(ids, *stop, tokenizer=TOKENIZER, skip_special_tokens=True):
    detokenizer, deltas = Detokenizer(tokenizer, stop, skip_special_tokens), []
    for token in ids:
        deltas.append(detokenizer.add(token))
        if detokenizer.stopped:
            break
    return [*deltas, detokenizer.finish()]


def test_no_delta_splits_a_character():
    deltas = stream(TOKENIZER.encode("東京 🙂").ids)
    assert [delta for delta in deltas if delta] == ["東", "京", " ", "🙂"]


def test_any_tokens_add_up_to_their_plain_decoding():
    choose = random.Random(0)
    for _ in range(300):
        ids = choose.choices(range(TOKENIZER.get_vocab_size()), k=choose.randint(1, 12))
        assert "".join(stream(ids)) == TOKENIZER.decode(ids)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [(["d hou"], "a re"), (["sun", "red"], "a "), (["sunny"], "a red house and the sun")],
)
def test_nothing_of_a_stop_string_is_sent_and_a_false_start_is_kept(stop, expected):
    assert "".join(stream(TOKENIZER.encode("a red house and the sun").ids, *stop)) == expected


def test_a_vocabulary_with_byte_tokens_keeps_its_spaces_and_survives_a_bad_byte():
    tokenizer = sentencepiece_tokenizer([])
    text = "the  house\n東🙂 and the sun"
    ids = tokenizer.encode(text).ids
    assert "".join(stream(ids, tokenizer=tokenizer)) == text
    spoiled = [*tokenizer.encode("🙂\n").ids, *map(tokenizer.token_to_id, ["<0xF0>", "a"])]
    assert "".join(stream(spoiled, tokenizer=tokenizer)) == "🙂\n\N{REPLACEMENT CHARACTER}a"


def test_special_tokens_can_be_kept():
    ids = TOKENIZER.encode("a<s>b").ids
    assert ["".join(stream(ids, skip_special_tokens=skip)) for skip in (True, False)] == [
        "ab",
        "a<s>b",
    ]
