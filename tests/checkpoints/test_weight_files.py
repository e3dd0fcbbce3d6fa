"""Which of a folder's files hold the weights. transformers judges."""

import json
import shutil

import pytest
from huggingface_hub import is_offline_mode
from safetensors.torch import load_file, save_file

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint
from tests.support.checkpoints import altered
from tests.support.pictures import png
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.services import Embedder

INDEX = "model.safetensors.index.json"
SHARD = "model-00001-of-00001.safetensors"


def save_other_weights(folder, name):
    tensors = load_file(folder / "model.safetensors")
    save_file({key: tensor * 0.5 for key, tensor in tensors.items()}, folder / name)
    return tensors.keys()


async def assert_transformers_rows(folder):
    image = png(50, 30)
    rows = await Embedder(folder)(image)
    assert relative_error(rows, Reference(folder).embedding(image)) < FLOAT32_PARITY


@pytest.mark.parametrize("keeps_shards", [False, True], ids=["shards gone", "shards left over"])
async def test_a_whole_file_outranks_a_stale_index(tiny, tmp_path, keeps_shards):
    folder = altered(tiny, tmp_path / "m")
    shards = dict.fromkeys(save_other_weights(folder, SHARD), SHARD)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    if not keeps_shards:
        (folder / SHARD).unlink()
    await assert_transformers_rows(folder)


async def test_the_file_that_the_config_names_outranks_both(tiny, tmp_path):
    named = {"transformers_weights": "tuned.safetensors"}
    folder = altered(tiny, tmp_path / "m", config=lambda c: c.update(named))
    save_other_weights(folder, "tuned.safetensors")
    await assert_transformers_rows(folder)


def test_the_config_cannot_name_a_file_outside_the_folder(tiny, tmp_path):
    shutil.copy(tiny / "model.safetensors", tmp_path)
    named = {"transformers_weights": "../model.safetensors"}
    with pytest.raises(SetupError, match=r"^config\.json: transformers_weights: "):
        Embedder(altered(tiny, tmp_path / "m", config=lambda c: c.update(named)))


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (None, r"has no model\.safetensors$"),
        ({}, rf"^{INDEX}: weight_map: Field required"),
        ({"weight_map": {"a": 1}}, rf"^{INDEX}: weight_map\.a: "),
    ],
)
def test_missing_weights_or_a_bad_index_are_named(tiny, tmp_path, index, cause):
    folder = altered(tiny, tmp_path / "m", without=["*.safetensors"])
    if index is not None:
        (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(SetupError, match=cause):
        Embedder(folder)


@pytest.mark.real_weights
@pytest.mark.skipif(is_offline_mode(), reason="it asks the hub")
def test_a_hub_model_is_asked_for_a_file_that_it_lacks_without_a_warning(smolvlm, caplog):
    checkpoint = Checkpoint.open(smolvlm)
    assert not checkpoint.holds("params.json")
    assert checkpoint.holds("merges.txt")
    assert "params.json" not in caplog.text
