"""transformers' `from_pretrained`, with its failures as ours."""

from typing import Any

from transformers.utils import logging as transformers_logging

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint


def from_pretrained(kind: Any, checkpoint: Checkpoint, **options: Any) -> Any:
    transformers_logging.disable_progress_bar()
    try:
        loaded, report = kind.from_pretrained(
            checkpoint.name if checkpoint.on_hub else checkpoint.folder,
            revision=checkpoint.revision if checkpoint.on_hub else None,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
            **options,
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(f"transformers cannot load {checkpoint.name!r}: {cause}") from error
    # transformers has filled these with random numbers.
    if missing := sorted(report["missing_keys"]):
        raise SetupError(f"the checkpoint has no tensor {missing[0]}")
    for name, found, expected in sorted(report["mismatched_keys"]):
        raise SetupError(
            f"the tensor {name} has the shape {list(found)}, "
            f"but the config calls for {list(expected)}"
        )
    return loaded
