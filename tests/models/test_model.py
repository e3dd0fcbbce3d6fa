import json

import pytest

from mmstitch.errors import IncompatibleError, SetupError
from mmstitch.types.model_info import ModelIdentity
from tests.support.checkpoints import altered
from tests.support.services import open_model


def test_an_unsupported_type_is_refused_with_the_supported_ones(tiny, tmp_path):
    folder = altered(tiny, tmp_path / "m", config=lambda c: c.update(model_type="bert"))
    with pytest.raises(SetupError, match=r"unsupported type 'bert'; supported: .*idefics3"):
        open_model(folder)


@pytest.mark.parametrize("name", ["config.json", "processor_config.json"])
def test_a_missing_config_is_named(tiny, tmp_path, name):
    with pytest.raises(SetupError, match=f"has no .*{name}"):
        open_model(altered(tiny, tmp_path / "m", without=[name]))


def test_a_config_with_a_syntax_error_gives_its_line(tiny, tmp_path):
    folder = altered(tiny, tmp_path / "m")
    (folder / "config.json").write_text('{\n"a": 1,\n}')
    with pytest.raises(SetupError, match=r"config\.json is not JSON: .*line [23]"):
        open_model(folder)


def test_a_config_saved_by_a_windows_editor_is_the_same_model(tiny, tmp_path):
    folder = altered(tiny, tmp_path / "m")
    text = json.dumps(json.loads((tiny / "config.json").read_text()), indent="\t")
    (folder / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert open_model(folder).identity == open_model(tiny).identity


def test_omitted_text_sizes_take_transformers_defaults(tiny, tmp_path):
    folder = altered(tiny, tmp_path / "m", config=lambda c: c["text_config"].pop("hidden_size"))
    assert open_model(folder).info.embedding_width == 4096


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"num_crops": 4}, "this family has: longest_edge"), ({"longest_edge": "x"}, "integer")],
)
def test_a_bad_image_option_is_named(tiny, options, cause):
    with pytest.raises(SetupError, match=cause):
        open_model(tiny, **options)


def test_spelling_out_a_default_option_changes_nothing(tiny):
    assert open_model(tiny, longest_edge=96).identity == open_model(tiny).identity


def test_revisions_are_compared_only_when_both_sides_have_one():
    ours = ModelIdentity("abc", "digest", {})
    ours.require(ModelIdentity(None, "digest", {}), "encoder")
    with pytest.raises(IncompatibleError, match="the encoder runs revision abc, not def"):
        ours.require(ModelIdentity("def", "digest", {}), "encoder")
