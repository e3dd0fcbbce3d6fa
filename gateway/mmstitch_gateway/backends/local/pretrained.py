"""Loads a model with transformers' `from_pretrained`, and refuses one with missing weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint


def location(checkpoint: Checkpoint) -> dict[str, Any]:
    """The arguments that tell transformers where a checkpoint is."""
    if checkpoint.on_hub:
        return {"pretrained_model_name_or_path": checkpoint.name, "revision": checkpoint.revision}
    return {"pretrained_model_name_or_path": checkpoint.folder}


@contextmanager
def load_errors(checkpoint: Checkpoint) -> Iterator[None]:
    """Turn whatever transformers raises into a SetupError."""
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"transformers cannot load {checkpoint.name!r}: {cause}") from error


def from_pretrained(model_class: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    """Load a model from the checkpoint's files."""
    return _load(model_class, checkpoint, **location(checkpoint), use_safetensors=True, **options)


def from_tensors(
    model_class: Any, checkpoint: Checkpoint, tensors: dict[str, torch.Tensor], **options: Any
) -> Any:
    """Load a model from tensors that the caller has read from the checkpoint's files."""
    source = {"pretrained_model_name_or_path": None, "state_dict": tensors}
    return _load(model_class, checkpoint, **source, **options)


def _load(model_class: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    transformers_logging.disable_progress_bar()
    with load_errors(checkpoint):
        loaded, report = model_class.from_pretrained(
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            **options,
        )
    # transformers has filled these with random numbers.
    missing = sorted(report["missing_keys"])
    if missing:
        raise SetupError(f"the checkpoint has no tensor {missing[0]}")
    mismatched = sorted(report["mismatched_keys"])
    if mismatched:
        name, found, expected = mismatched[0]
        raise SetupError(
            f"the tensor {name} has the shape {list(found)}, "
            f"but the config calls for {list(expected)}"
        )
    return loaded
