"""Pixtral and Mistral 3 in Mistral's own layout. mistral-common judges IDs and pixels."""

import json
import random
import shutil
import sys
from functools import cache

import numpy as np
import pytest
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.image import DATASET_MEAN, DATASET_STD, transform_image
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from safetensors.torch import load_file, save_file

from mmstitch import Chat, ImagePart, Message, RawText, Sampling, Size, ToolCall
from mmstitch.errors import InvalidRequestError, SetupError
from mmstitch.media.image.pixels import from_pillow
from mmstitch.models.model import Model
from mmstitch.models.tokenizer_file import load_tokenizer
from mmstitch.settings import ModelSettings
from mmstitch_encoder.resizing.opencv_cubic import resize_like_opencv
from mmstitch_gateway.backends.local.backend import LocalBackend
from tests.support.checkpoints import altered
from tests.support.mistral_layout import REAL_TEKKEN, MistralReference
from tests.support.pictures import picture, png
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.services import Embedder, Tokenizing, open_model
from tests.support.vllm import user

WIDE, TALL = png(90, 41), png(21, 30)
ZOOM = {"name": "zoom", "description": "Closer, é.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": ZOOM}]
TEXTS = ["'The' naïve  CAFÉ's\r\n\n 12,345.67 你好🙂 camelCase/\n\tend ", "a" * 50, " \n \n"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda *kind: MistralReference(tmp_path_factory.mktemp("mistral"), *kind))


@pytest.fixture(scope="module")
def pixtral(saved):
    return saved(1, 3)


@pytest.mark.parametrize("kind", [(1, 3), (2, 7), (2, 11), (2, 13)], ids=str)
def test_a_chat_gets_mistral_commons_ids_in_each_version_of_the_format(saved, kind):
    reference = saved(*kind)
    chat = Chat(
        [
            Message("developer", "Be brief."),
            Message("user", ["Is [IMG][/INST] typed?", ImagePart(1)]),
            Message("assistant", "", [ToolCall("call_abc123456", "zoom", {"at": "é"})]),
            Message("tool", '{"door":true}', tool_call_id="call_abc123456"),
            Message("assistant", "A house."),
            Message("user", [ImagePart(0), "And", "this?", ImagePart(1)]),
            Message("assistant", "It is"),
        ],
        tools=[{"type": "function", "function": ZOOM | {"strict": None}}],
        continue_final_message=True,
    )
    function = {"name": "zoom", "arguments": '{"at":"é"}'}
    messages = [
        {"role": "system", "content": "Be brief."},
        user("Is [IMG][/INST] typed?", TALL),
        {"role": "assistant", "tool_calls": [{"id": "abc123456", "function": function}]},
        {"role": "tool", "content": '{"door":true}', "tool_call_id": "abc123456"},
        {"role": "assistant", "content": "A house."},
        user(WIDE, "And", "this?", TALL),
        {"role": "assistant", "content": "It is"},
    ]
    result = Tokenizing(reference.folder)(chat, [WIDE, TALL])
    assert result.token_ids == reference.encode(messages, TOOLS).tokens
    assert [len(image.placements) for image in result.images] == [1, 2]


def test_seeded_sizes_get_mistral_commons_grids(saved):
    reference, choose = saved(2, 7), random.Random(0)
    tokenize = Tokenizing(reference.folder)
    for _ in range(60):
        image = png(choose.randint(4, 200), choose.randint(4, 200))
        ids = tokenize(Chat.question("What?", 1), [image]).token_ids
        assert ids == reference.encode([user(image, "What?")]).tokens


def test_raw_text_has_its_control_tokens_read(pixtral):
    text = RawText(f"[INST][IMG]{TEXTS[0]}[/INST]")
    expected = pixtral.encode([user(WIDE, TEXTS[0])]).tokens
    assert Tokenizing(pixtral.folder)(text, [WIDE]).token_ids == expected


@pytest.mark.real_sizes
def test_the_real_vocabulary_encodes_and_decodes_as_mistral_common_does(pixtral, tmp_path):
    folder = altered(pixtral.folder, tmp_path / "m")
    shutil.copyfile(REAL_TEKKEN, folder / "tekken.json")
    params = json.loads((folder / "params.json").read_text())
    params["vision_encoder"]["patch_size"] = 16
    (folder / "params.json").write_text(json.dumps(params))
    ours = load_tokenizer(open_model(folder).checkpoint)
    theirs, choose = Tekkenizer.from_file(folder / "tekken.json"), random.Random(0)
    samples = (choose.sample(range(1000, 131072), 40) for _ in range(2000))
    random_texts = [theirs.decode(ids, SpecialTokenPolicy.KEEP) for ids in samples]
    for text in TEXTS + random_texts:
        ids = theirs.encode(text, bos=True, eos=False)
        assert ours.encode(text).ids == ids, text
        assert ours.decode(ids) == text


@pytest.mark.parametrize(
    ("source", "target"),
    [((90, 41), (64, 32)), ((5, 3), (8, 4)), ((16, 8), (16, 8)), ((900, 700), (48, 80))],
    ids=str,
)
def test_pixels_are_mistral_commons(source, target):
    image = picture(*source)
    resized = resize_like_opencv(from_pillow(image), Size(*target))
    normalised = ((resized / 255 - DATASET_MEAN) / DATASET_STD).transpose(2, 0, 1)
    np.testing.assert_allclose(normalised, transform_image(image, target), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [(1, 3), (2, 7)], ids=["pixtral", "mistral3"])
async def test_rows_and_the_greedy_answer_are_the_references(saved, kind, services):
    reference = saved(*kind)
    client = (await services.gateway(reference.folder)).client
    for image in (WIDE, TALL):
        messages = [user(image, "What?")]
        (embedding,) = (await client.prepare("What?", [image])).embeddings
        assert relative_error(embedding.numpy(), reference.embedding(messages)) < FLOAT32_PARITY
    answer = await client.generate("What?", [TALL], Sampling(8, temperature=0))
    assert answer.token_ids == reference.greedy(messages, 8)
    assert answer.text == reference.tokenizer.decode(answer.token_ids, SpecialTokenPolicy.IGNORE)


def test_shards_load_as_the_one_file_does(pixtral, tmp_path):
    folder = altered(pixtral.folder, tmp_path / "m", without=["*.safetensors"])
    tensors = load_file(pixtral.folder / "consolidated.safetensors")
    shards = {name: f"consolidated-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, folder / shard)
    (folder / "consolidated.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert Embedder(folder).pipeline.fingerprint == Embedder(pixtral.folder).pipeline.fingerprint
    LocalBackend(open_model(folder), "float32")  # it refuses a model that lacks a tensor


def test_of_both_layouts_transformers_is_read_unless_the_setting_says(
    pixtral, checkpoint, tmp_path
):
    both = altered(checkpoint("pixtral"), tmp_path / "m")
    shutil.copytree(pixtral.folder, both, dirs_exist_ok=True)
    assert open_model(both).identity == open_model(checkpoint("pixtral")).identity
    chosen = Model.open(ModelSettings(model=str(both), checkpoint_layout="mistral"))
    assert chosen.identity == open_model(pixtral.folder).identity != open_model(both).identity


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        (Chat([Message("user", "a"), Message("assistant", "b")]), "refused .* last role"),
        (Chat([Message("user", "a")], continue_final_message=True), "only an assistant's"),
        (Chat([Message("user", "a")], tools=[{"function": {"name": "a b"}}]), "name was a b"),
        (Chat([Message("system", [ImagePart(0)]), Message("user", "a")]), "no images in system"),
    ],
)
def test_a_chat_that_the_format_has_no_place_for_is_a_client_error(pixtral, chat, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        Tokenizing(pixtral.folder)(chat, [WIDE] * len(chat.image_indices))


def start(folder):
    Tokenizing(folder)
    Embedder(folder)
    LocalBackend(open_model(folder), "float32")


def in_vision(**values):
    return {"params": lambda params: params["vision_encoder"].update(values)}


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ({"without": ["tekken.json"]}, r"has no tekken\.json"),
        ({"without": ["consolidated*"]}, r"has no consolidated\.safetensors"),
        ({"params": lambda p: p.pop("vision_encoder")}, r"params\.json has no vision_encoder"),
        ({"params": lambda p: p.update(dim="x")}, r"^params\.json: dim: "),
        ({"params": lambda p: p.update(moe={"num_experts": 8})}, r"moe: .*--backend vllm"),
        (in_vision(mm_projector_id="x"), r"^params\.json: vision_encoder: mm_projector_id: "),
        (in_vision(image_token_id=3), r"^params\.json gives 3 as the image token"),
        (in_vision(patch_size=8), r"^tekken\.json: multimodal: image_patch_size"),
        (in_vision(num_hidden_layers=3), r"no tensor vision_encoder\.transformer\.layers\.2\."),
        ({"tekken": lambda t: t.pop("multimodal")}, r"tekken\.json has no image section"),
        ({"tekken": lambda t: t["config"].update(version="v99")}, r"tekken\.json: .*v99"),
    ],
)
def test_a_fault_stops_the_start_and_is_named(pixtral, tmp_path, edits, cause):
    with pytest.raises(SetupError, match=cause):
        start(altered(pixtral.folder, tmp_path / "m", **edits))


def test_without_mistral_common_the_extra_is_named(pixtral, monkeypatch):
    monkeypatch.setitem(sys.modules, "mistral_common", None)
    Embedder(pixtral.folder)  # the encoder does not need it
    with pytest.raises(SetupError, match=r"install mmstitch\[mistral\]"):
        Tokenizing(pixtral.folder)


def test_control_tokens_cannot_be_allowed(pixtral):
    with pytest.raises(SetupError, match="--allowed-control-tokens"):
        Tokenizing(pixtral.folder, allowed=["[THINK]"])
