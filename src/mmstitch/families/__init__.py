"""The model families. docs/models.md says how to add one."""

from collections.abc import Mapping
from importlib import import_module

from mmstitch.checkpoint import Checkpoint
from mmstitch.errors import SetupError
from mmstitch.families.base import Family

# config.json's model_type -> the name of the family's module, here and under the encoder's towers.
FAMILIES = {
    "idefics3": "idefics3",
}


def find_family(checkpoint: Checkpoint) -> str:
    model_type = str(checkpoint.config.get("model_type"))
    if model_type not in FAMILIES:
        raise SetupError(
            f"the model {checkpoint.name!r} has the unsupported type {model_type!r}; "
            f"supported: {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]


def load_family(name: str, checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    family: Family = import_module(f"{__name__}.{name}").load(checkpoint, image_options)
    return family
