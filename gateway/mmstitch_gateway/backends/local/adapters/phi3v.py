"""Loads Phi-3 vision's language model as a plain Phi-3, because its own class is remote code."""

from copy import deepcopy
from typing import Any

import torch
from transformers import Phi3Config, Phi3ForCausalLM

from mmstitch.models.model import Model
from mmstitch.models.tokenizer_file import load_tokenizer
from mmstitch_gateway.backends.local.pretrained import from_pretrained

# These name the remote code, the vision side, and an attention kernel that only some GPUs have.
_NOT_FOR_THE_LANGUAGE_MODEL = frozenset(
    {
        "model_type",
        "architectures",
        "auto_map",
        "img_processor",
        "embd_layer",
        "_attn_implementation",
    }
)
# config.json gives </s> as the end, which the model does not write.
_EOS_TOKENS = ("<|end|>", "<|endoftext|>")


def load(model: Model, dtype: torch.dtype) -> Any:
    checkpoint = model.checkpoint
    values = {
        name: deepcopy(value)
        for name, value in checkpoint.config.items()
        if name not in _NOT_FOR_THE_LANGUAGE_MODEL
    }
    loaded = from_pretrained(Phi3ForCausalLM, checkpoint, dtype=dtype, config=Phi3Config(**values))
    configured = loaded.generation_config.eos_token_id
    eos_ids = set(configured if isinstance(configured, list) else [configured])
    tokenizer = load_tokenizer(checkpoint)
    eos_ids.update(tokenizer.token_to_id(token) for token in _EOS_TOKENS)
    loaded.generation_config.eos_token_id = sorted(eos_ids - {None})
    return loaded
