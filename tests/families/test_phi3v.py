import random
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer

from mmstitch import Chat, ImagePart, Message, RawText, Sampling, Size, TokenIds
from mmstitch.errors import SetupError
from tests.support import checkpoints, needs
from tests.support.checkpoints import TINY, altered
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import Embedder, Tokenizing, open_model

STORED = TINY / "phi3v"
EXPECTED = load_file(STORED / "expected.safetensors")  # by Microsoft's own code
WIDE, TALL = ((STORED / f"{name}.png").read_bytes() for name in ("wide", "tall"))


def greedy(folder, inputs, count):
    """Each token from a full pass over the embeddings, with no cache."""
    model = transformers.Phi3ForCausalLM.from_pretrained(
        folder, config=checkpoints.phi3_config(folder), dtype=torch.float32
    )
    ids = []
    with torch.inference_mode():
        for _ in range(count):
            ids.append(int(model(inputs_embeds=inputs[None], logits_to_keep=1).logits.argmax()))
            inputs = torch.cat([inputs, model.get_input_embeddings().weight[ids[-1:]]])
    return ids


@pytest.mark.parametrize("name", ["wide", "tall", "large"])
async def test_embeddings_are_the_references(name):
    rows = await Embedder(STORED)((STORED / f"{name}.png").read_bytes())
    np.testing.assert_allclose(rows, EXPECTED[f"{name}.embeds"], atol=1e-4, rtol=0)
    assert relative_error(rows, EXPECTED[f"{name}.embeds"]) < FLOAT32_PARITY


async def test_with_the_real_vocabulary_the_answer_follows_from_the_references_prompt(
    checkpoint, tmp_path, services
):
    real = needs.third_party("families/data/phi-3.5-vision-instruct")
    folder = altered(checkpoint("phi3v"), tmp_path / "m", without=["tokenizer*", "*.jinja"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(real / name, folder)
    client = (await services.gateway(folder)).client
    ids = EXPECTED["prompt.input_ids"]
    expected = greedy(folder, EXPECTED["prompt.inputs_embeds"], 8)
    for source in ("miss", "memory"):
        answer = await client.generate("Compare them.", [WIDE, TALL], Sampling(max_tokens=8))
        assert (answer.token_ids, answer.summary.images[0].cache) == (expected, source)
        tokenized = await client.tokenize("Compare them.", [WIDE, TALL])
        assert tokenized.token_ids == torch.where(ids < 0, 32044, ids).tolist()


@pytest.mark.parametrize("short_context", [4096, 1090], ids=["within it", "outgrowing it"])
async def test_the_answer_keeps_its_images_whatever_the_short_context(
    checkpoint, tmp_path, services, short_context
):
    def shorten(config):
        config["original_max_position_embeddings"] = short_context
        config["rope_scaling"]["long_factor"] = [4.0] * 6

    folder = altered(checkpoint("phi3v"), tmp_path / "m", config=shorten)
    client = (await services.gateway(folder)).client
    prompt = RawText("<|image_2|><|image_1|> the")
    ids = (await client.tokenize(prompt, [WIDE, TALL])).token_ids
    assert 1090 - 8 < len(ids) < 1090

    table = load_file(folder / "model.safetensors")["model.embed_tokens.weight"].float()
    bos, rest = table[:1], table[ids[1 + 625 + 1 + 457 :]]
    inputs = torch.cat([bos, EXPECTED["tall.embeds"], bos, EXPECTED["wide.embeds"], rest])
    answer = await client.generate(prompt, [WIDE, TALL], Sampling(max_tokens=12))
    assert answer.token_ids == greedy(folder, inputs, 12)


def test_each_piece_between_tags_is_tokenized_alone_from_text_and_from_ids(checkpoint):
    folder, choose = checkpoint("phi3v"), random.Random(0)
    tokenize, vocabulary = Tokenizing(folder), Tokenizer.from_file(str(folder / "tokenizer.json"))
    atoms = ["", " ", "\n", "the", "<", ">", "|", "é東", "<|end|>", "<|user|>\n", "  "]
    image = vocabulary.token_to_id("<|image|>")
    for _ in range(200):
        numbers = [2, 1, 2][: choose.randint(2, 3)]
        first, *rest = ("".join(choose.choices(atoms, k=3)) for _ in range(len(numbers) + 1))
        text, expected = first, vocabulary.encode(first).ids
        for number, piece in zip(numbers, rest, strict=True):
            text += f"<|image_{number}|>{piece}"
            expected += [image] * {1: 457, 2: 469}[number] + vocabulary.encode(piece).ids
        for prompt in (RawText(text), TokenIds(vocabulary.encode(text).ids)):
            assert tokenize(prompt, [Size(672, 336), Size(336, 672)]).token_ids == expected, text


def test_a_chat_may_show_its_images_in_any_order(checkpoint):
    chat = Chat([Message("user", [ImagePart(1), ImagePart(0), ImagePart(1)])])
    first, second = Tokenizing(checkpoint("phi3v"))(chat, [Size(672, 336), Size(336, 672)]).images
    assert second.placements[0].offset < first.placements[0].offset < second.placements[1].offset


async def test_num_crops_is_an_option_of_both_services_and_of_the_fingerprint(checkpoint):
    folder, image = checkpoint("phi3v"), WIDE
    sixteen = Embedder(folder, num_crops=16)
    (placed,) = Tokenizing(folder, num_crops=16)(Chat.question("", 1), [image]).images
    assert len(await sixteen(image)) == placed.embedding_count > 781
    assert sixteen.pipeline.fingerprint != Embedder(folder).pipeline.fingerprint


def test_another_order_of_the_views_is_refused(tmp_path):
    def reorder(config):
        config["embd_layer"]["hd_transform_order"] = "glb_sub"

    with pytest.raises(SetupError, match="hd_transform_order"):
        open_model(altered(STORED, tmp_path / "m", config=reorder))


async def test_a_checkpoint_without_its_language_model_is_refused_by_tensor(services):
    with pytest.raises(SetupError, match=r"no tensor lm_head\.weight"):
        await services.gateway(STORED, "127.0.0.1:1", ["127.0.0.1:1"])
