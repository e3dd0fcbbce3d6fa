"""Mistral Small 3.1's tokenizer.json, whose split pattern is not that of Mistral's tokenizer."""

import json

import pytest
import transformers
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from mmstitch import RawText
from mmstitch.settings import Limits, TextSettings
from mmstitch_tokenizer.tokenizer import PromptTokenizer
from tests.support.checkpoints import altered
from tests.support.mistral_layout import REAL_TEKKEN
from tests.support.services import open_model

TEXT = "'The' iPhone costs 1299: a/b.\n/c"
WARNING = "incorrect regex pattern"
# The files were converted with this class, which has another model's pattern as its default.
WRONG_PATTERN = TikTokenConverter().pattern


def with_tokenizer(source, folder, tokenizer, pattern, text_type="mistral", **tokenizer_config):
    def edit(config):
        config["text_config"]["model_type"] = text_type
        config["image_token_index"] = tokenizer.token_to_id("[IMG]")
        config["transformers_version"] = "4.50.0"

    altered(source, folder, config=edit, tokenizer_config=lambda c: c.update(tokenizer_config))
    split = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def our_ids(folder, **settings):
    tokenizer = PromptTokenizer(open_model(folder), Limits(), TextSettings(**settings))
    return tokenizer.tokenize(RawText(TEXT), []).token_ids


def transformers_ids(folder, **options):
    return transformers.AutoTokenizer.from_pretrained(folder, **options).encode(TEXT)


@pytest.fixture(scope="module")
def padded(checkpoint):
    """The tiny vocabulary, as large as Tekken's. One of its tokens tells the patterns apart."""
    saved = json.loads((checkpoint("mistral3") / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    for piece in ["iP", *(f"unused{i}" for i in range(100_000))]:
        vocabulary[piece] = len(vocabulary)
    saved["model"]["merges"].append(["i", "P"])
    return Tokenizer.from_str(json.dumps(saved))


def test_it_warns_until_the_setting_applies_transformers_fix(checkpoint, padded, tmp_path, caplog):
    folder = with_tokenizer(checkpoint("mistral3"), tmp_path / "m", padded, WRONG_PATTERN)
    fixed = our_ids(folder, fix_mistral_regex=True)
    assert WARNING not in caplog.text
    as_saved = our_ids(folder)
    assert WARNING in caplog.text
    assert "--fix-mistral-regex" in caplog.text
    assert fixed == transformers_ids(folder, fix_mistral_regex=True) != as_saved


def test_a_small_vocabulary_is_not_tekkens(checkpoint, caplog):
    folder = checkpoint("mistral3")
    assert our_ids(folder, fix_mistral_regex=True) == our_ids(folder) == transformers_ids(folder)
    assert WARNING not in caplog.text


@pytest.mark.real_sizes
def test_with_the_real_vocabulary_the_fix_gives_mistral_commons_ids(checkpoint, tmp_path, caplog):
    saved = json.loads(REAL_TEKKEN.read_bytes())
    saved["special_tokens"] = Tekkenizer.DEPRECATED_SPECIAL_TOKENS  # it predates that key
    (tmp_path / "tekken.json").write_text(json.dumps(saved))
    converted = convert_tekken_tokenizer(str(tmp_path / "tekken.json"), chat_template="unused")
    expected = Tekkenizer.from_file(tmp_path / "tekken.json").encode(TEXT, bos=False, eos=False)

    def saved_as(name, pattern, **options):
        tokenizer = converted.backend_tokenizer
        return with_tokenizer(
            checkpoint("mistral3"), tmp_path / name, tokenizer, pattern, **options
        )

    wrong = saved_as("wrong", WRONG_PATTERN)
    for mode in ("file", "transformers"):
        assert our_ids(wrong, tokenizer_mode=mode, fix_mistral_regex=True) == expected
    assert our_ids(saved_as("right", saved["config"]["pattern"])) == expected
    assert our_ids(saved_as("flagged", WRONG_PATTERN, fix_mistral_regex=True)) == expected
    assert our_ids(saved_as("another model", WRONG_PATTERN, text_type="qwen3")) != expected
    assert WARNING not in caplog.text
    assert our_ids(wrong) == transformers_ids(wrong) != expected
