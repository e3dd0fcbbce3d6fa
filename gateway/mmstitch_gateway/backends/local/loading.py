"""Loads a checkpoint's language model with transformers."""

from typing import Any

import torch
from transformers import AutoModelForImageTextToText
from transformers.utils import logging as transformers_logging

from mmstitch.errors import SetupError
from mmstitch.model import Model


def load_language_model(model: Model, dtype: torch.dtype) -> Any:
    """A transformers model whose `generate` takes `inputs_embeds`."""
    checkpoint = model.checkpoint
    transformers_logging.disable_progress_bar()
    kind: Any = AutoModelForImageTextToText
    try:
        loaded, report = kind.from_pretrained(
            checkpoint.name if checkpoint.on_hub else checkpoint.folder,
            revision=checkpoint.revision if checkpoint.on_hub else None,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"transformers cannot load {checkpoint.name!r}: {cause}") from error
    # transformers would fill these with random numbers, and go on.
    if missing := sorted(report["missing_keys"]):
        raise SetupError(f"the checkpoint has no tensor {missing[0]}")
    return loaded
