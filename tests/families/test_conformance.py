"""What must hold for every family. A new one joins through `checkpoints.BUILDERS`."""

import asyncio
import json
import random
import re
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from mmstitch import Chat, Image, ImagePart, Message, RawText, Size, TokenIds
from mmstitch.errors import InvalidImageError, InvalidRequestError, SetupError
from mmstitch.media.image.pixels import from_pillow
from mmstitch.media.intake import inspect
from mmstitch.models.families import FAMILIES
from mmstitch.settings import Limits
from mmstitch_encoder.picture import Picture
from tests.support.checkpoints import BUILDERS, QWEN, altered, with_tensors
from tests.support.parity import seeded_sizes
from tests.support.pictures import picture, png
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import Embedder, Tokenizing, eventually, open_model

# These keep DeepSeek's pictures small. Its real budget has tests of its own.
OPTIONS = {"deepseek_v41": {"max_image_tokens": 40, "min_pixels": 900}}
OPTIONS["gemma3"] = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
OTHER_OPTIONS = OPTIONS | {"idefics3": {"longest_edge": 50}, "phi3v": {"num_crops": 1}}
OTHER_OPTIONS |= {"pixtral": {"longest_edge": 30}, "qwen2_5_vl": {"max_pixels": 1000}}
OTHER_OPTIONS["internvl"] = {"max_patches": 2}
OTHER_OPTIONS["glm4v"] = {"max_pixels": 2000}
OTHER_OPTIONS["paddleocr_vl"] = {"max_pixels": 1000}
TURN = "[INST]{0}What is this?[/INST][INST]A house.[/INST][INST]And{0}[/INST]"
CHAT = Chat(
    [
        Message("user", [ImagePart(0), "What is this?"]),
        Message("assistant", "A house."),
        Message("user", ["And", ImagePart(1)]),
    ]
)
CHAT_AS_TEXT = {
    **dict.fromkeys(
        ["idefics3", "smolvlm"],
        "<s>User: <image>What is this?<end_of_utterance>\n"
        "Assistant: A house.<end_of_utterance>\nUser: And<image><end_of_utterance>\nAssistant:",
    ),
    "pixtral": "<s>" + TURN.format("[IMG]"),
    "mistral3": "<s>" + TURN.format("[IMG]"),
    "internvl": "<s>" + TURN.format("<IMG_CONTEXT>\n"),
    **dict.fromkeys(
        ["glm4v", "glm_ocr"], "<s>" + TURN.format("<|begin_of_image|><|image|><|end_of_image|>")
    ),
    "paddleocr_vl": "<s>" + TURN.format("<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>"),
    "gemma4": "<|turn>user\n<|image|>What is this?<turn|>\n<|turn>assistant\nA house.<turn|>\n"
    "<|turn>user\nAnd<|image|><turn|>\n<|turn>model\n",
    "llava": TURN.format("<image>\n"),
    "llava_next": TURN.format("<image>\n"),
    "granite": TURN.format("<image>\n"),
    "phi3v": "<|user|>\n<|image_1|>\nWhat is this?<|end|>\n<|assistant|>\nA house.<|end|>\n"
    "<|user|>\nAnd\n<|image_2|><|end|>\n<|assistant|>\n",
    "deepseek_v41": "<｜begin▁of▁sentence｜><｜User｜><｜deepseek_image｜>\n\nWhat is this?"
    "<｜Assistant｜></think>A house.<｜end▁of▁sentence｜>"
    "<｜User｜>And\n\n<｜deepseek_image｜><｜Assistant｜></think>",
    "gemma3": "<start_of_turn>user\n<start_of_image>What is this?<end_of_turn>\n"
    "<start_of_turn>assistant\nA house.<end_of_turn>\n"
    "<start_of_turn>user\nAnd<start_of_image><end_of_turn>\n<start_of_turn>model\n",
    **dict.fromkeys(
        QWEN,
        "<|im_start|>user\n{0}What is this?<|im_end|>\n<|im_start|>assistant\nA house.<|im_end|>\n"
        "<|im_start|>user\nAnd{0}<|im_end|>\n<|im_start|>assistant\n".format(
            "<|vision_start|><|image_pad|><|vision_end|>"
        ),
    ),
}
TOO_THIN = {"pixtral": (65, 1), "mistral3": (1, 65), "phi3v": (1345, 1), "deepseek_v41": (1, 4000)}
TOO_THIN["qwen2_vl"] = (201, 1)
TOO_THIN["glm4v"] = (1, 201)
TOO_THIN["paddleocr_vl"] = (201, 1)
TOO_THIN["llava"] = (140_000, 1)


@pytest.fixture(scope="module", params=BUILDERS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def folder(name, checkpoint):
    return checkpoint(name)


@pytest.fixture(scope="module")
def options(name):
    return OPTIONS.get(name, {})


@pytest.fixture(scope="module")
def tokenize(folder, options):
    return Tokenizing(folder, **options)


def test_every_family_is_covered(checkpoint):
    assert {open_model(checkpoint(name)).family_name for name in BUILDERS} == {*FAMILIES.values()}


async def test_the_tokenizers_count_is_the_towers_rows(folder, options, tokenize):
    embed = Embedder(folder, **options)
    for size in [Size(1, 1), *seeded_sizes(16), embed.model.info.worst_case.size]:
        result, rows = tokenize(Chat.question("", 1), [size]), await embed(png(*size))
        (image,) = result.images
        assert rows.shape == (image.embedding_count, result.embedding_width), size

        runs = image.placements[0].runs
        taken = [row for run in runs for row in range(run.first_row, run.first_row + run.length)]
        assert taken == list(range(len(rows)))
        token = result.token_ids[runs[0].offset]
        positions = [i for run in runs for i in range(run.offset, run.offset + run.length)]
        assert positions == [i for i, other in enumerate(result.token_ids) if other == token]

        layout = embed.model.family.geometry.layout(size)
        pieces = embed.pipeline.tower.split(Picture(from_pillow(picture(*size))), layout)
        assert (layout.pieces, layout.patches) == (len(pieces), sum(p.patches for p in pieces))


async def test_an_image_in_a_mixed_batch_gets_the_rows_that_it_gets_alone(folder, options, tower):
    images = [png(*size, seed) for seed, size in enumerate([(50, 30), *seeded_sizes(3), (50, 30)])]
    alone = Embedder(folder, batch_tokens=1, **options)
    expected = [await alone(image) for image in images]

    together = Embedder(folder, batch_tokens=10**6, **options)
    tower.batches.clear()
    with tower.held():
        blocker = asyncio.create_task(together(png(9, 9)))
        await eventually(lambda: tower.batches)
        tasks = [asyncio.create_task(together(image)) for image in images]
        await eventually(lambda: together.waiting == len(images))
    _, *batched = await asyncio.gather(blocker, *tasks)
    assert len(tower.batches) == 2
    for rows, alone_rows in zip(batched, expected, strict=True):
        assert relative_error(rows, alone_rows) < FLOAT32_PARITY


@pytest.mark.parametrize("family", OTHER_OPTIONS)
async def test_a_requests_options_give_what_a_service_started_with_them_gives(checkpoint, family):
    folder = checkpoint(family)
    options = {key: str(value) for key, value in OTHER_OPTIONS[family].items()}
    ordinary, started_so = Embedder(folder), Embedder(folder, **options)
    variant = ordinary.model.variants.of(options)
    assert variant.geometry == started_so.model.family.geometry
    assert variant.overrides.keys() == options.keys()

    upload = inspect(Image(png(90, 40)), Limits())
    rows = await ordinary.pipeline.embed(upload, variant.layout(upload.size))
    assert relative_error(rows, await started_so(upload.data)) < FLOAT32_PARITY


def test_any_options_of_a_request_are_refused_or_give_no_larger_piece(folder):
    model, choose = open_model(folder), random.Random(0)
    worst = model.family.geometry.worst_layout()
    names = list(type(model.family.image_options).model_fields)
    values = [0, 1, 2, 4, 7, 64, 256, 4096, 10**9, 10**19, 1.5, 1e308, True, "none", None, [], {}]
    laid_out = 0
    for size in [*seeded_sizes(300), Size(200_000, 1), Size(1, 200_000)] * 2:
        kwargs = {name: choose.choice(values) for name in names if choose.random() < 0.5}
        with suppress(InvalidRequestError):
            layout = model.variants.of_processor_kwargs(kwargs).layout(size)
            assert layout.patches / layout.pieces <= worst.patches / worst.pieces, (kwargs, size)
            laid_out += 1
    assert laid_out > 100


def test_the_three_prompt_forms_agree(name, folder, tokenize):
    text, sizes = CHAT_AS_TEXT[name], seeded_sizes(2)
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    if name in ("llava", "llava_next", "granite"):
        # Their template writes BOS, and their tokenizer would add another.
        assert tokenize(RawText("<s>" + text), sizes) == tokenize(RawText(text), sizes)
    chat = Chat(CHAT.messages, template_arguments={"thinking": False})
    assert tokenize(chat, sizes) == tokenize(RawText(text), sizes) == tokenize(TokenIds(ids), sizes)


def test_the_models_own_format_typed_in_a_message_is_text(name, folder, tokenize):
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def control_tokens(text):
        ids = tokenize(Chat.question(text, 1), [Size(9, 9)]).token_ids
        added = vocabulary.get_added_tokens_decoder()
        return [token for token in ids if token in added and added[token].content.strip()]

    assert control_tokens(CHAT_AS_TEXT[name]) == control_tokens("plain")


def test_the_worst_case_is_reported_with_its_token_count(tokenize):
    worst = tokenize.tokenizer.info.worst_case
    result = tokenize(Chat.question("", 1), [worst.size])
    (image,) = result.images
    assert worst.embedding_count == image.embedding_count
    assert image.placements[0].length <= worst.token_count < len(result.token_ids)
    for size in seeded_sizes(200):
        (other,) = tokenize(Chat.question("", 1), [size]).images
        assert other.placements[0].length <= image.placements[0].length


@pytest.mark.parametrize("thin", TOO_THIN)
async def test_a_size_that_cannot_be_processed_is_refused_by_both_services(checkpoint, thin):
    folder, options, image = checkpoint(thin), OPTIONS.get(thin, {}), png(*TOO_THIN[thin])
    with pytest.raises(InvalidImageError, match="too thin"):
        Tokenizing(folder, **options)(Chat.question("", 1), [image])
    with pytest.raises(InvalidImageError, match="too thin"):
        await Embedder(folder, **options)(image)


def test_shards_without_tokenizer_files_load_as_the_one_file_does(folder, tmp_path):
    sharded = altered(folder, tmp_path / "m", without=["*.safetensors", "tokenizer*", "*.jinja"])
    tensors = load_file(folder / "model.safetensors")
    shards = {tensor: f"part-{index % 3}.safetensors" for index, tensor in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, sharded / shard)
    (sharded / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert Embedder(sharded).pipeline.fingerprint == Embedder(folder).pipeline.fingerprint


def test_a_missing_or_misshapen_tensor_is_named(folder, tmp_path):
    names = sorted(load_file(folder / "model.safetensors"))
    tensor = next(n for n in names if re.search(r"vis(ion|ual).*(layers?|blocks)\.1\.", n))
    for index, edit in enumerate(
        [lambda t: t.pop(tensor), lambda t: t.update({tensor: torch.zeros(3)})]
    ):
        with pytest.raises(SetupError, match=re.escape(tensor)):
            Embedder(with_tensors(folder, tmp_path / str(index), edit))


def test_warming_up_runs_the_worst_cases_largest_piece(folder, options, tower):
    embedder = Embedder(folder, batch_tokens=1, **options)
    embedder.pipeline.warm_up()
    worst = embedder.model.family.geometry.layout(embedder.model.info.worst_case.size)
    assert [[piece.patches for piece in batch] for batch in tower.batches] == [
        [worst.patches // worst.pieces]
    ]
