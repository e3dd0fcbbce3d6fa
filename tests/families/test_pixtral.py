import asyncio
import shutil

import pytest
import torch

from mmstitch import Chat, ImagePart, Message, Size
from mmstitch.errors import SetupError
from mmstitch_encoder.towers.nn import onednn
from tests.support import checkpoints, needs
from tests.support.pictures import png
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.services import Embedder, Tokenizing, eventually, open_model


@pytest.mark.parametrize(("merge", "patch"), [(None, 16), (2, 14)], ids=["pixtral", "mistral3"])
async def test_three_ragged_requests_are_one_flat_batch(tmp_path, tower, monkeypatch, merge, patch):
    folder = checkpoints.pixtral(tmp_path, merge, patch, longest_edge=1024)
    narrow, wider = (688, 1024), (704, 1024)
    requests = [[narrow], [narrow, narrow, narrow, wider], [narrow, narrow]]
    sizes = [size for request in requests for size in request]
    images = [png(*size, seed) for seed, size in enumerate(sizes)]
    reference = Reference(folder)
    expected = [reference.embedding(image) for image in images]

    calls, attend = [], torch.nn.functional.scaled_dot_product_attention

    def watched(q, k, v, *mask, **options):
        calls.append((k.shape[-2], mask, options))
        return attend(q, k, v, *mask, **options)

    embed = Embedder(folder, batch_tokens=10**6)
    monkeypatch.setattr(onednn, "should_attend", lambda *_: False)  # it takes a segment at a time
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    with tower.held():
        blocker = asyncio.create_task(embed(png(9, 9)))
        await eventually(lambda: tower.batches)
        tasks = [asyncio.create_task(embed(image)) for image in images]
        await eventually(lambda: embed.waiting == 7)
    _, *batched = await asyncio.gather(blocker, *tasks)

    assert list(map(len, tower.batches)) == [1, 7]
    for rows, alone in zip(batched, expected, strict=True):
        assert relative_error(rows, alone) < FLOAT32_PARITY
    lengths = {piece.patches for batch in tower.batches for piece in batch}
    assert {length for length, _, _ in calls} == lengths
    assert not any(mask or options for _, mask, options in calls)


async def test_several_feature_layers(tmp_path):
    folder, image = checkpoints.pixtral(tmp_path, layer=[1, 0]), png(50, 30)
    expected = Reference(folder).embedding(image)
    assert relative_error(await Embedder(folder)(image), expected) < FLOAT32_PARITY


def test_break_and_end_tokens_take_no_row(checkpoint):
    result = Tokenizing(checkpoint("pixtral"))(Chat.question("", 1), [Size(8, 8)])
    (placement,) = result.images[0].placements
    assert result.token_ids[placement.offset :][: placement.length] == [4, 4, 5, 4, 4, 6]
    runs = [(run.offset - placement.offset, run.length, run.first_row) for run in placement.runs]
    assert runs == [(0, 2, 0), (3, 2, 2)]


def test_ministrals_own_template_gives_the_references_ids(checkpoint, tmp_path):
    template = needs.third_party("families/data/ministral-3-14b-reasoning/chat_template.jinja")
    folder = checkpoints.altered(checkpoint("mistral3"), tmp_path / "m")
    shutil.copyfile(template, folder / "chat_template.jinja")
    chat = Chat(
        [
            Message("system", "Be brief."),
            Message("user", ["What is this?", ImagePart(0)]),
            Message("assistant", "A house."),
            Message("user", [ImagePart(1), "And", "this?"]),
        ]
    )
    images = [png(50, 30), png(20, 60)]
    assert Tokenizing(folder)(chat, images).token_ids == Reference(folder).token_ids(chat, images)


def test_pixtrals_image_processor_before_another_tower_is_refused(checkpoint, tmp_path):
    def clip(config):
        config["vision_config"]["model_type"] = "clip_vision_model"

    with pytest.raises(SetupError, match="image_processor_type"):
        open_model(checkpoints.altered(checkpoint("pixtral"), tmp_path / "m", config=clip))
