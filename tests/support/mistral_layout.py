"""Tiny checkpoints in Mistral's own layout, and mistral-common as the judge of their prompts."""

import json
import re
from functools import cache
from importlib.resources import files

import torch
import transformers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from safetensors.torch import save_file

from tests.support.checkpoints import TEXT, VISION, randomise

REAL_TEKKEN = files("mistral_common") / "data/tekken_240911.json"  # Pixtral 12B's
VOCABULARY_SIZE, PATCH, LONGEST_EDGE, IMAGE_TOKEN = 1024, 4, 64, 10
# From transformers' names to Mistral's, applied in order.
_RENAMES = {
    r"^model\.vision_tower\.": "vision_encoder.",
    r"^model\.multi_modal_projector\.linear_1": "vision_language_adapter.w_in",
    r"^model\.multi_modal_projector\.linear_2": "vision_language_adapter.w_out",
    r"^model\.multi_modal_projector\.norm": "pre_mm_projector_norm",
    r"^model\.(multi_modal_projector|language_model)\.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    r"\.([qkvo])_proj": r".w\1",
    r"\.mlp\.": ".feed_forward.",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


@cache
def _real_tekken():
    saved = json.loads(REAL_TEKKEN.read_bytes())
    return saved | {"vocab": saved["vocab"][:VOCABULARY_SIZE]}


def write_tekken(folder, version, merge):
    """The start of the real vocabulary. From v11 on, the file lists its special tokens."""
    saved = dict(_real_tekken())
    sizes = {"default_vocab_size": VOCABULARY_SIZE, "default_num_special_tokens": 40}
    saved["config"] = saved["config"] | sizes | {"version": f"v{version}"}
    saved.pop("multimodal", None)
    saved.pop("image", None)
    image = {"image_patch_size": PATCH, "max_image_size": LONGEST_EDGE, "spatial_merge_size": merge}
    saved["multimodal" if version < 11 else "image"] = image
    if version >= 11:
        spellings = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
        spellings += ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
        saved["special_tokens"] = [
            {"rank": rank, "token_str": spelling, "is_control": True}
            for rank, spelling in enumerate(spellings)
        ]
    (folder / "tekken.json").write_text(json.dumps(saved))


def _transformers_model(merge):
    vision = {"model_type": "pixtral", "patch_size": PATCH, "image_size": LONGEST_EDGE}
    text = {"model_type": "mistral", "vocab_size": VOCABULARY_SIZE, "rms_norm_eps": 1e-5}
    text |= {"num_key_value_heads": 2, "sliding_window": None, "eos_token_id": 2}
    shared = {
        "vision_config": VISION | vision | {"hidden_act": "silu", "rope_theta": 100.0},
        "text_config": TEXT | text | {"rope_theta": 1000.0},
        "image_token_index": IMAGE_TOKEN,
        "vision_feature_layer": -1,
        "tie_word_embeddings": False,
    }
    if merge > 1:
        config = transformers.Mistral3Config(spatial_merge_size=merge, **shared)
    else:
        config = transformers.LlavaConfig(vision_feature_select_strategy="full", **shared)
    return randomise(transformers.AutoModelForImageTextToText.from_config(config), 0).eval()


def _params(config, merge):
    text = config.text_config
    vision = VISION | {"num_channels": 3, "image_size": LONGEST_EDGE, "patch_size": PATCH}
    vision |= {"rope_theta": 100.0, "image_token_id": IMAGE_TOKEN}
    if merge > 1:
        vision |= {"mm_projector_id": "patch_merge", "spatial_merge_size": merge}
        vision |= {"adapter_bias": False, "add_pre_mm_projector_layer_norm": True}
    return {
        "dim": text.hidden_size,
        "n_layers": text.num_hidden_layers,
        "head_dim": text.head_dim,
        "hidden_dim": text.intermediate_size,
        "n_heads": text.num_attention_heads,
        "n_kv_heads": text.num_key_value_heads,
        "rope_theta": 1000.0,
        "norm_eps": text.rms_norm_eps,
        "vocab_size": VOCABULARY_SIZE,
        "max_position_embeddings": text.max_position_embeddings,
        "vision_encoder": vision,
    }


def _consolidated(model):
    tensors = {}
    for name, tensor in model.state_dict().items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if name.endswith(("wq.weight", "wk.weight")):
            # Every one has two heads: (heads, 2 halves, pairs, in) -> (heads, pairs, 2, in)
            tensor = tensor.unflatten(0, (2, 2, -1)).transpose(1, 2).flatten(0, 2)
        tensors[name] = tensor.contiguous()
    return tensors


class MistralReference:
    """Writes a checkpoint: Pixtral, or with `merge` Mistral 3.

    mistral-common gives the IDs and the pixels. transformers runs the same weights on them.
    """

    def __init__(self, folder, merge=1, version=3):
        self.folder, self._model = folder, _transformers_model(merge)
        write_tekken(folder, version, merge)
        (folder / "params.json").write_text(json.dumps(_params(self._model.config, merge)))
        save_file(_consolidated(self._model), folder / "consolidated.safetensors")
        self.tokenizer = MistralTokenizer.from_file(folder / "tekken.json")

    def encode(self, messages, tools=None):
        """`messages` are as OpenAI's API takes them."""
        request = ChatCompletionRequest.from_openai(messages, tools)
        if messages[-1]["role"] == "assistant":
            request.messages[-1].prefix = True
        return self.tokenizer.encode_chat_completion(request)

    def _inputs(self, messages):
        encoded = self.encode(messages)
        (pixels,) = (torch.tensor(image, dtype=torch.float32) for image in encoded.images)
        images = {"pixel_values": pixels[None], "image_sizes": torch.tensor([pixels.shape[1:]])}
        return torch.tensor([encoded.tokens]), images

    @torch.inference_mode()
    def embedding(self, messages):
        _, images = self._inputs(messages)
        (rows,) = self._model.get_image_features(**images, return_dict=True).pooler_output
        return rows.numpy()

    def greedy(self, messages, max_tokens):
        ids, images = self._inputs(messages)
        output = self._model.generate(ids, **images, do_sample=False, max_new_tokens=max_tokens)
        return output[0, ids.shape[1] :].tolist()
