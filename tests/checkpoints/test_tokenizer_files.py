"""Tokenizers as fine-tuning tools save them. transformers judges each."""

import json
import shutil
from importlib.resources import files

import pytest
import transformers
from tokenizers import Tokenizer

from mmstitch import Chat, RawText, Sampling
from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.tokenizer_file import load_tokenizer
from tests.support import needs
from tests.support.checkpoints import altered
from tests.support.pictures import png
from tests.support.reference import Reference
from tests.support.services import Tokenizing

IMAGE = png(90, 40)
TABLE = "Read the <cell>first</cell> and  <cell> second."


def entry(content, special=False, **rules):
    return {"content": content, "special": special, "normalized": False, **rules}


def file_tokens(folder):
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    return {str(token.pop("id")): token for token in added}


def vocabulary_size(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()


def with_config_tokens(source, folder, *entries, gap=0):
    """A copy whose tokenizer_config.json lists more tokens than its tokenizer.json has."""
    new = {str(i): token for i, token in enumerate(entries, vocabulary_size(source) + gap)}
    listed = file_tokens(source) | dict(reversed(new.items()))  # the IDs give the order
    return altered(source, folder, tokenizer_config=lambda c: c.update(added_tokens_decoder=listed))


@pytest.mark.parametrize(
    "mode", ["file", pytest.param("transformers", marks=pytest.mark.real_sizes)]
)
def test_tokens_that_only_the_config_lists_are_tokens_the_image_token_too(tiny, tmp_path, mode):
    tuned = [entry("<cell>", lstrip=True), entry("</cell>"), entry("<secret>", special=True)]
    folder = with_config_tokens(tiny, tmp_path / "m", *tuned)
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["added_tokens"] = [t for t in saved["added_tokens"] if t["content"] != "<image>"]
    (folder / "tokenizer.json").write_text(json.dumps(saved))

    tokenize, reference = Tokenizing(folder, mode), Reference(folder)
    ids = tokenize(Chat.question(TABLE, 1), [IMAGE]).token_ids
    assert ids == reference.token_ids(TABLE, [IMAGE])
    cell, secret = reference.processor.tokenizer.convert_tokens_to_ids(["<cell>", "<secret>"])
    assert ids.count(cell) == 2
    assert secret not in tokenize(Chat.question("<secret>")).token_ids  # a special one stays text
    assert secret in tokenize(RawText("<secret>")).token_ids


def test_qwens_image_token_may_follow_the_vocabulary_in_the_config_alone(checkpoint, tmp_path):
    source = altered(checkpoint("qwen2_vl"), tmp_path / "source")
    path = source / "tokenizer.json"
    path.write_text(path.read_text().replace("<|image_pad|>", "<|unused|>"))
    listed = with_config_tokens(source, tmp_path / "listed", entry("<|image_pad|>", special=True))
    image_token = {"image_token_id": vocabulary_size(source)}
    folder = altered(listed, tmp_path / "m", config=lambda c: c.update(image_token))
    expected = Reference(folder).token_ids("What?", [IMAGE])
    assert Tokenizing(folder)(Chat.question("What?", 1), [IMAGE]).token_ids == expected


def test_a_token_that_only_the_config_marks_special_stays_text(tiny, tmp_path):
    folder = with_config_tokens(tiny, tmp_path / "m", entry("<secret>", special=True))
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.add_tokens(["<secret>"])
    saved.save(str(folder / "tokenizer.json"))
    secret = saved.token_to_id("<secret>")
    assert transformers.AutoTokenizer.from_pretrained(folder).added_tokens_decoder[secret].special

    tokenize = Tokenizing(folder)
    assert secret not in tokenize(Chat.question("<secret>")).token_ids
    assert secret in tokenize(RawText("<secret>")).token_ids


def assert_transformers_ids(folder, text):
    expected = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer = load_tokenizer(Checkpoint.open(str(folder)))
    ids = tokenizer.encode(text).ids
    assert ids == expected.encode(text)
    assert tokenizer.decode(ids) == expected.decode(ids, skip_special_tokens=True)
    assert ids != Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids


def test_a_token_listed_past_a_gap_gets_transformers_id_and_a_warning(tiny, tmp_path, caplog):
    folder = with_config_tokens(tiny, tmp_path / "m", entry("<cell>"), gap=5)
    assert_transformers_ids(folder, TABLE)
    assert f"lists the token '<cell>' at {vocabulary_size(tiny) + 5}" in caplog.text


SPECIAL_TOKENS = {
    "named": {"table_token": "<cell>", "pad_token": "</cell>"},
    "as objects": {"pad_token": {"__type": "AddedToken", "content": "<cell>", "lstrip": True}},
    "listed by transformers 4": {"additional_special_tokens": ["</cell>", "<cell>"]},
    "listed by transformers 5": {"extra_special_tokens": ["</cell>", "<cell>"]},
    "named in an object": {"extra_special_tokens": {"a_token": "</cell>", "b_token": "<cell>"}},
}


@pytest.mark.parametrize("form", SPECIAL_TOKENS)
def test_special_tokens_that_have_no_id_are_numbered_as_transformers_does(tiny, tmp_path, form):
    def save(config):
        for name in ("extra_special_tokens", "model_specific_special_tokens"):
            config.pop(name, None)
        config.update(SPECIAL_TOKENS[form])

    assert_transformers_ids(altered(tiny, tmp_path / "m", tokenizer_config=save), TABLE)


@pytest.mark.parametrize("is_superseded", [False, True])
def test_the_older_files_count_unless_the_config_lists_its_tokens(tiny, tmp_path, is_superseded):
    folder = tmp_path / "m"
    if is_superseded:
        with_config_tokens(tiny, folder, entry("</cell>"))
    else:
        altered(tiny, folder)
    (folder / "added_tokens.json").write_text(json.dumps({"<cell>": vocabulary_size(tiny)}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"bos_token": "</cell>"}))
    assert_transformers_ids(folder, TABLE)
    expected = Reference(folder).token_ids("What?")
    assert Tokenizing(folder)(Chat.question("What?")).token_ids == expected


async def test_the_local_backend_writes_a_token_that_only_the_config_lists(
    tiny, tmp_path, services
):
    """The model's last token leaves tokenizer.json, and comes back as a tuned one."""
    last = vocabulary_size(tiny) - 1
    source = altered(tiny, tmp_path / "source")
    saved = json.loads((source / "tokenizer.json").read_text())
    model = saved["model"]
    model["vocab"] = {text: i for text, i in model["vocab"].items() if i != last}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in model["vocab"]]
    (source / "tokenizer.json").write_text(json.dumps(saved))
    tuned = with_config_tokens(source, tmp_path / "tuned", entry("<cell>"))
    others = {"suppress_tokens": list(range(last))}
    folder = altered(tuned, tmp_path / "m", generation_config=lambda c: c.update(others))

    client = (await services.gateway(folder)).client
    answer = await client.generate("What?", [IMAGE], Sampling(2, temperature=0))
    assert answer.text == Reference(folder).greedy("What?", [IMAGE], 2)[1] == "<cell><cell>"


def test_without_tokenizer_json_it_is_built_from_vocab_json_and_merges_txt(checkpoint, tmp_path):
    source = checkpoint("qwen2_5_vl")
    folder = with_config_tokens(source, tmp_path / "m", entry("<cell>"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["tokenizer_class"] = "Qwen2Tokenizer"
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    Tokenizer.from_file(str(source / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    expected = Reference(folder).token_ids(TABLE, [IMAGE])
    assert Tokenizing(folder)(Chat.question(TABLE, 1), [IMAGE]).token_ids == expected


@pytest.mark.real_sizes
@pytest.mark.parametrize("mode", ["file", "transformers"])
def test_without_tokenizer_json_it_is_built_from_a_sentencepiece_model(checkpoint, tmp_path, mode):
    """LLaVA 1.6's real vocabulary, which is Mistral 7B's, and its real template."""
    template = needs.third_party("families/data/llava-v1.6-mistral-7b-hf/chat_template.jinja")
    folder = altered(
        checkpoint("llava_next"),
        tmp_path / "m",
        without=["tokenizer*"],
        config=lambda c: c.update(image_token_index=32000),
    )
    shutil.copyfile(template, folder / "chat_template.jinja")
    shutil.copyfile(files("mistral_common") / "data/tokenizer.model.v1", folder / "tokenizer.model")
    listed = {"32000": entry("<image>", special=True), "32001": entry("<cell>")}
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"added_tokens_decoder": listed})
    )
    expected = Reference(folder).token_ids(TABLE, [IMAGE])
    assert Tokenizing(folder, mode)(Chat.question(TABLE, 1), [IMAGE]).token_ids == expected


@pytest.mark.parametrize("mode", ["file", "transformers"])
def test_without_any_vocabulary_it_does_not_start(checkpoint, tmp_path, mode):
    folder = altered(checkpoint("qwen2_5_vl"), tmp_path / "m", without=["tokenizer.json"])
    (folder / "merges.txt").write_text("")
    with pytest.raises(SetupError, match=r"has no tokenizer\.json, nor .*vocab\.json and merges"):
        Tokenizing(folder, mode)


@pytest.mark.parametrize(
    ("name", "key"),
    [("internvl", "start_image_token"), ("gemma4", "eoi_token"), ("gemma3", "eoi_token")],
)
def test_another_token_around_an_image_is_refused_by_name(checkpoint, tmp_path, name, key):
    source = checkpoint(name)
    folder = altered(source, tmp_path / "m", tokenizer_config=lambda c: c.update({key: "<cell>"}))
    reference = Reference(folder)
    cell = reference.processor.tokenizer.convert_tokens_to_ids("<cell>")
    assert cell in reference.token_ids("What?", [IMAGE])
    with pytest.raises(SetupError, match=rf"^tokenizer_config\.json: {key}: "):
        Tokenizing(folder)
