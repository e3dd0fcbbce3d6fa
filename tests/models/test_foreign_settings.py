"""Saved settings that transformers follows, and that we cannot, stop the start by name."""

import json
import shutil

import pytest

from mmstitch.errors import SetupError
from tests.support.pictures import png
from tests.support.reference import Reference
from tests.support.services import open_model

IMAGE = png(90, 40)


def copy_with(source, target, file, **values):
    shutil.copytree(source, target)
    path = target / file
    path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return target


def test_an_image_setting_in_the_tokenizers_config_is_refused(tiny, reference, tmp_path):
    folder = copy_with(tiny, tmp_path / "m", "tokenizer_config.json", image_mean=[0.1, 0.2, 0.3])
    theirs = Reference(folder).inputs("", [IMAGE])["pixel_values"]
    assert not theirs.equal(reference.inputs("", [IMAGE])["pixel_values"])
    with pytest.raises(SetupError, match=r"^tokenizer_config\.json: image_mean: "):
        open_model(folder)


@pytest.mark.parametrize("name", ["idefics3", "internvl", "qwen2_vl"])
def test_another_familys_image_processor_is_refused(checkpoint, tmp_path, name):
    folder = tmp_path / "m"
    shutil.copytree(checkpoint(name), folder)
    own = open_model(folder).checkpoint.image_config["image_processor_type"]
    for path in folder.glob("*processor_config.json"):
        path.write_text(path.read_text().replace(own, "CLIPImageProcessor"))
    with pytest.raises(SetupError, match="image_processor_type: 'CLIPImageProcessor' is not this"):
        open_model(folder)
