import re
from types import SimpleNamespace

import pytest
import torch

from mmstitch.errors import SetupError
from tests.support import checkpoints
from tests.support.checkpoints import altered, with_tensors
from tests.support.pictures import png
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.services import Embedder, open_model


def one_tile_at_a_time(tower):
    """transformers' Pixtral tower packs a batch into one row, which LLaVA-NeXT cannot take."""
    forward = tower.forward

    def each(tiles, **options):
        states = [forward(tile[None], **options).hidden_states for tile in tiles]
        layers = zip(*states, strict=True)  # those that were not asked for are None
        return SimpleNamespace(
            hidden_states=[None if s[0] is None else torch.cat(s) for s in layers]
        )

    tower.forward = each


@pytest.mark.parametrize("layer", [-1, 2, [3, 1], [0, -2, 0]], ids=str)
@pytest.mark.parametrize("tower", ["clip_vision_model", "siglip_vision_model", "pixtral"])
async def test_any_feature_layers_over_any_tower(tmp_path, tower, layer):
    folder, image = checkpoints.llava_next(tmp_path, tower, layer), png(70, 41)
    reference = Reference(folder)
    if tower == "pixtral":
        one_tile_at_a_time(reference.model.model.vision_tower)
    assert (
        relative_error(await Embedder(folder)(image), reference.embedding(image)) < FLOAT32_PARITY
    )


async def test_blocks_past_the_deepest_layer_are_not_needed(tmp_path):
    full, image = checkpoints.llava_next(tmp_path / "full", layer=[-3, 1]), png(70, 41)

    def prune(tensors):
        deep = [n for n in tensors if re.search(r"vision_tower.*(layers\.[23]|post_layernorm)", n)]
        assert deep
        for name in deep:
            del tensors[name]

    rows = await Embedder(with_tensors(full, tmp_path / "pruned", prune))(image)
    assert relative_error(rows, Reference(full).embedding(image)) < FLOAT32_PARITY


@pytest.mark.parametrize(
    ("root", "inner"),
    [("", "vision_model."), ("", ""), ("model.", ""), ("model.", "vision_model.")],
)
@pytest.mark.parametrize("name", ["granite", "mistral3"])
def test_each_way_of_naming_the_tensors_is_the_same_model(checkpoint, tmp_path, name, root, inner):
    def rename(tensors):
        for old in list(tensors):
            bare = old.removeprefix("model.").replace("vision_model.", "")
            tensors[root + bare.replace("vision_tower.", f"vision_tower.{inner}")] = tensors.pop(
                old
            )

    renamed = with_tensors(checkpoint(name), tmp_path / "m", rename)
    assert Embedder(renamed).pipeline.fingerprint == Embedder(checkpoint(name)).pipeline.fingerprint


async def test_a_strip_that_leaves_no_line_has_only_the_whole_views_rows(checkpoint):
    folder, image = checkpoint("llava_next"), png(900, 1)
    rows = await Embedder(folder)(image)
    assert len(rows) == 16
    assert relative_error(rows, Reference(folder).embedding(image)) < FLOAT32_PARITY


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"vision_feature_layer": [1, 5]}, "not in a tower of 4 blocks"),
        ({"vision_feature_select_strategy": "full"}, "needs vision_feature_select_strategy"),
        ({"image_grid_pinpoints": [[16, 32]]}, "image_grid_pinpoints differ"),
    ],
)
def test_a_config_that_the_reference_cannot_run_is_refused(checkpoint, tmp_path, change, cause):
    folder = altered(checkpoint("llava_next"), tmp_path / "m", config=lambda c: c.update(change))
    with pytest.raises(SetupError, match=cause):
        Embedder(folder)


def test_the_family_has_no_image_options(checkpoint):
    with pytest.raises(SetupError, match="this family has: none"):
        open_model(checkpoint("granite"), num_crops=4)
