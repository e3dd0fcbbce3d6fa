"""Loads the language model of a checkpoint in Mistral's own layout as transformers' Mistral."""

import re
from typing import Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from safetensors import safe_open
from transformers import GenerationConfig, MistralConfig, MistralForCausalLM

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint, ConfigSection
from mmstitch.models.mistral_layout import ROTATED_WEIGHTS, MistralCheckpoint, rope_row_order
from mmstitch.models.model import Model
from mmstitch.models.tekken import load_mistral_tokenizer
from mmstitch_gateway.backends.local.pretrained import from_tensors, load_errors

# Keys of params.json that make it another language model than the plain Mistral.
_UNSUPPORTED = (
    "llama_4_scaling",
    "moe",
    "qk_nope_head_dim",
    "quantization",
    "quantization_config",
    "yarn",
)
# From Mistral's names to transformers'.
_OUTER_NAMES = {
    "tok_embeddings.weight": "model.embed_tokens.weight",
    "norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
}
_LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
_LAYER_TENSOR = re.compile(r"(layers\.\d+)\.(.+)\.weight")


class _LanguageParams(ConfigSection):
    """params.json, read into the names of transformers' MistralConfig."""

    hidden_size: PositiveInt = Field(validation_alias="dim")
    intermediate_size: PositiveInt = Field(validation_alias="hidden_dim")
    num_hidden_layers: PositiveInt = Field(validation_alias="n_layers")
    num_attention_heads: PositiveInt = Field(validation_alias="n_heads")
    num_key_value_heads: PositiveInt = Field(validation_alias="n_kv_heads")
    rms_norm_eps: PositiveFloat = Field(validation_alias="norm_eps")
    tie_word_embeddings: bool = Field(False, validation_alias="tied_embeddings")
    hidden_act: Literal["silu"] = Field("silu", validation_alias="activation")
    head_dim: PositiveInt
    vocab_size: PositiveInt
    rope_theta: PositiveFloat
    sliding_window: PositiveInt | None = None


def load(model: Model, dtype: torch.dtype) -> Any:
    checkpoint = model.checkpoint
    assert isinstance(checkpoint, MistralCheckpoint)
    for key in _UNSUPPORTED:
        if checkpoint.config.get(key):
            raise SetupError(
                f"params.json: {key}: the local backend runs only Mistral's plain language model "
                "from this layout; use --backend vllm"
            )
    params = checkpoint.parse(_LanguageParams)
    values: dict[str, Any] = params.model_dump()
    config = MistralConfig(**values, max_position_embeddings=model.family.context_length)
    tensors = _language_tensors(checkpoint, params.head_dim)
    loaded = from_tensors(MistralForCausalLM, checkpoint, tensors, config=config, dtype=dtype)

    eos_id = load_mistral_tokenizer(checkpoint).instruct_tokenizer.tokenizer.eos_id
    with load_errors(checkpoint):
        defaults = {"eos_token_id": eos_id} | checkpoint.generation_config
        loaded.generation_config = GenerationConfig(**defaults)
    return loaded


def _language_tensors(checkpoint: Checkpoint, head_width: int) -> dict[str, torch.Tensor]:
    """The language model's tensors, under transformers' names and in its order of rows."""
    shards = checkpoint.read_shard_index()
    paths = map(checkpoint.file, set(shards.values()) if shards else [checkpoint.weights_file])
    tensors = {}
    for path in paths:
        with load_errors(checkpoint), safe_open(path, framework="pt") as file:
            for name in filter(_renamed, file.keys()):
                tensor = file.get_tensor(name)
                if name.endswith(ROTATED_WEIGHTS):
                    tensor = tensor[rope_row_order(len(tensor), head_width)]
                tensors[_renamed(name)] = tensor
    return tensors


def _renamed(name: str) -> str:
    """transformers' name for a tensor. It is empty for one that is not the language model's."""
    match = _LAYER_TENSOR.fullmatch(name)
    if match and match[2] in _LAYER_NAMES:
        return f"model.{match[1]}.{_LAYER_NAMES[match[2]]}.weight"
    return _OUTER_NAMES.get(name, "")
