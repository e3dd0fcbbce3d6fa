"""Loads a vision-language model without its tower and projector, which only the encoder runs."""

from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoConfig

from mmstitch.models.checkpoint import Checkpoint
from mmstitch_gateway.backends.local.pretrained import from_pretrained, load_errors, location


def load_without_tower(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """The checkpoint's own transformers class, which has its masks and its way to generate."""
    with load_errors(checkpoint):
        config = AutoConfig.from_pretrained(**location(checkpoint), trust_remote_code=False)
        whole_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    return from_pretrained(_towerless_class(whole_class), checkpoint, dtype=dtype)


def _towerless_class(whole_class: Any) -> Any:
    """A subclass that drops the tower as it is built, which is before any tensor is read."""

    def build(model: Any, *arguments: Any, **options: Any) -> None:
        whole_class.__init__(model, *arguments, **options)
        _drop_tower(model)

    # transformers finds the rules for renaming a checkpoint's tensors by class name and module.
    members = {"__init__": build, "__module__": whole_class.__module__}
    return type(whole_class.__name__, (whole_class,), members)


def _drop_tower(model: Any) -> None:
    """Remove every module that stands beside the language model."""
    decoder = model.get_decoder()
    if decoder is model.base_model:
        return
    ignored = set(model._keys_to_ignore_on_load_unexpected or ())
    for name, module in list(model.base_model.named_children()):
        if decoder not in module.modules():
            setattr(model.base_model, name, None)
            ignored.add(rf"(^|\.){name}\.")
    # Or transformers would warn of each tensor that it leaves in the file.
    model._keys_to_ignore_on_load_unexpected = ignored
