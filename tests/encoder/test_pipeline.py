import asyncio

import pytest
import torch
from safetensors.torch import load_file

from mmstitch.errors import MmstitchError, SetupError
from tests.support import checkpoints
from tests.support.checkpoints import with_tensors
from tests.support.pictures import png
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import Embedder, eventually

FC1 = "model.vision_model.encoder.layers.1.mlp.fc1.weight"
PROJECTOR = "model.connector.modality_projection.proj.weight"


def fingerprint(folder, **settings):
    return Embedder(folder, **settings).pipeline.fingerprint


async def test_later_images_decode_while_the_tower_is_busy_and_then_share_a_batch(
    tiny, reference, tower, decodes
):
    embed = Embedder(tiny, batch_tokens=4096)
    images = [png(90, 30), png(40, 90), png(90, 90)]
    with tower.held():
        tasks = [asyncio.create_task(embed(images[0]))]
        await eventually(lambda: tower.batches)
        tasks += [asyncio.create_task(embed(image)) for image in images[1:]]
        await eventually(lambda: embed.waiting == 2)
        assert len(decodes) == 3
    embeddings = await asyncio.gather(*tasks)
    assert list(map(len, tower.batches)) == [4, 7 + 10]
    for image, embedding in zip(images, embeddings, strict=True):
        assert relative_error(embedding, reference.embedding(image)) < FLOAT32_PARITY


async def test_the_tower_needs_no_language_model_and_no_tokenizer(tiny, tmp_path, reference):
    def vision_only(tensors):
        for name in [name for name in tensors if "text_model" in name or "lm_head" in name]:
            del tensors[name]

    folder = with_tensors(tiny, tmp_path / "m", vision_only)
    (folder / "tokenizer.json").unlink()
    image = png(50, 40)
    assert relative_error(await Embedder(folder)(image), reference.embedding(image)) < 1e-4


def test_only_the_shards_that_hold_the_tower_are_opened(tiny, tmp_path, reference):
    folder = checkpoints.altered(tiny, tmp_path / "m", without=["*.safetensors"])
    reference.model.save_pretrained(folder, max_shard_size="20KB")
    shards = list(folder.glob("*.safetensors"))
    unneeded = [s for s in shards if all("text_model" in name for name in load_file(s))]
    assert unneeded
    for shard in unneeded:
        shard.unlink()
    assert fingerprint(folder) == fingerprint(tiny)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop(FC1), f"no tensor {FC1}"),
        (lambda t: t.update({FC1: torch.zeros(4, 4)}), rf"{FC1} has the shape \[4, 4\]"),
        (lambda t: t.update({FC1: t[FC1].to(torch.int8)}), f"{FC1} is quantised"),
    ],
)
def test_a_bad_tensor_is_named_at_start_up(tiny, tmp_path, edit, cause):
    with pytest.raises(SetupError, match=cause):
        Embedder(with_tensors(tiny, tmp_path / "m", edit))


def test_a_weights_file_that_was_cut_short_is_named(tiny, tmp_path):
    path = checkpoints.altered(tiny, tmp_path / "m") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(SetupError, match=r"cannot read .*model\.safetensors"):
        Embedder(path.parent)


async def test_rows_that_are_not_finite_are_an_error(tiny, tmp_path):
    folder = with_tensors(tiny, tmp_path / "m", lambda t: t[PROJECTOR].mul_(1e5))
    with pytest.raises(MmstitchError, match="not finite in float16"):
        await Embedder(folder, "float16")(png(40, 40))


def test_the_fingerprint_follows_all_that_shapes_the_rows_and_not_the_name(tiny, tmp_path):
    def changed(name, **edits):
        return fingerprint(checkpoints.altered(tiny, tmp_path / name, **edits))

    different = [
        fingerprint(tiny),
        fingerprint(tiny, dtype="bfloat16"),
        fingerprint(tiny, longest_edge=64),
        fingerprint(with_tensors(tiny, tmp_path / "a", lambda t: t[FC1][0, 0].add_(1))),
        fingerprint(with_tensors(tiny, tmp_path / "b", lambda t: t[PROJECTOR][0, 0].add_(1))),
        changed("c", config=lambda c: c["vision_config"].update(hidden_act="gelu")),
        changed("d", processor_config=lambda c: c["image_processor"].update(image_std=[1, 1, 1])),
        changed("e", processor_config=lambda c: c["image_processor"].update(resample=3)),
    ]
    assert len(set(different)) == len(different)
    assert changed("f", config=lambda c: c["text_config"].update(vocab_size=9)) == different[0]


def test_warming_up_fills_a_batch(tiny, tower):
    Embedder(tiny, batch_tokens=640).pipeline.warm_up()
    assert [sum(piece.patches for piece in batch) for batch in tower.batches] == [640]
