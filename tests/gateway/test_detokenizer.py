import random

import pytest

from mmstitch_gateway.backends.local.detokenizer import Detokenizer
from tests.support.vocabularies import byte_level_tokenizer

TOKENIZER = byte_level_tokenizer(["<s>"])


def stream(ids, *stop):
    detokenizer, deltas = Detokenizer(TOKENIZER, stop), []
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
