"""Phi-3 vision's class ships as remote code. Its language model is transformers' plain Phi-3."""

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
_ENDS = ("<|end|>", "<|endoftext|>")


def load(model: Model, dtype: torch.dtype) -> Any:
    checkpoint = model.checkpoint
    values = {k: v for k, v in checkpoint.config.items() if k not in _NOT_FOR_THE_LANGUAGE_MODEL}
    loaded = from_pretrained(
        Phi3ForCausalLM, checkpoint, dtype=dtype, config=Phi3Config(**deepcopy(values))
    )
    given = loaded.generation_config.eos_token_id
    ends = {*(given if isinstance(given, list) else [given])}
    ends.update(map(load_tokenizer(checkpoint).token_to_id, _ENDS))
    loaded.generation_config.eos_token_id = sorted(ends - {None})
    return loaded
