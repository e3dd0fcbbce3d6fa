"""What is particular to LLaVA 1.5, judged by transformers."""

import json

import pytest

from mmstitch import Size
from mmstitch.errors import InvalidImageError, SetupError
from tests.support import checkpoints
from tests.support.checkpoints import altered
from tests.support.parity import assert_same_ids, assert_same_rows, seeded_sizes
from tests.support.services import open_model

CLIP = {"image_processor_type": "CLIPImageProcessor", "size": 16, "crop_size": 16}
LLAVA = CLIP | {"image_processor_type": "LlavaImageProcessor"}
SQUARE = {"height": 16, "width": 16}


def with_preprocessor(source, folder, values):
    """A copy with a preprocessor_config.json, as the released checkpoints have."""
    altered(source, folder, processor_config=lambda config: config.pop("image_processor"))
    (folder / "preprocessor_config.json").write_text(json.dumps(values))
    return folder


def test_ids_on_seeded_sizes(checkpoint):
    assert_same_ids(checkpoint("llava"), seeded_sizes(20))


@pytest.mark.parametrize(
    "preprocessor",
    [
        {"feature_extractor_type": "CLIPFeatureExtractor", "size": 16, "crop_size": 16},
        CLIP | {"size": {"shortest_edge": 21}, "do_pad": True},
        CLIP | {"size": {"height": 19, "width": 19}, "crop_size": SQUARE, "resample": 2},
        LLAVA | {"do_pad": True},
        LLAVA | {"do_pad": True, "do_center_crop": False, "image_mean": [0.1, 0.9, 0.5]},
        {"image_processor_type": "SiglipImageProcessorFast", "size": SQUARE},
        CLIP | {"default_to_square": True},
    ],
    ids=[
        "crop",
        "crop of a larger size",
        "stretch and crop",
        "pad",
        "pad alone",
        "stretch",
        "stretch to a number",
    ],
)
async def test_each_way_to_make_an_image_square(checkpoint, tmp_path, preprocessor):
    folder = with_preprocessor(checkpoint("llava"), tmp_path / "m", preprocessor)
    await assert_same_rows(folder, seeded_sizes(6))


async def test_a_siglip_tower_with_several_feature_layers(tmp_path):
    await assert_same_rows(checkpoints.llava(tmp_path, "siglip_vision_model", layer=[-1, 1]))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"do_center_crop": False}, "needs do_center_crop"),
        ({"crop_size": 12}, "crop_size gives 12x12, but config.json's .* image_size 16"),
        ({"size": 12}, "size 12 is under its crop_size 16"),
        ({"size": {"height": 16, "width": 20}}, "size is not a square"),
        ({"size": {"shortest_edge": 16, "longest_edge": 20}}, "size"),
        ({"pad_size": SQUARE}, "pad_size"),
        ({"image_processor_type": "BitImageProcessor"}, "image_processor_type"),
    ],
)
def test_a_preprocessor_that_we_cannot_follow_is_refused(checkpoint, tmp_path, change, cause):
    folder = with_preprocessor(checkpoint("llava"), tmp_path / "m", CLIP | change)
    with pytest.raises(SetupError, match=cause):
        open_model(folder)


def test_padding_takes_any_photo_but_no_long_strip(checkpoint, tmp_path):
    folder = with_preprocessor(checkpoint("llava"), tmp_path / "m", LLAVA | {"do_pad": True})
    geometry = open_model(folder).family.geometry
    assert geometry.layout(Size(16000, 9000)).pieces == 1
    with pytest.raises(InvalidImageError, match="takes 400000000 pixels"):
        geometry.layout(Size(20000, 10))
