"""The registry of model families. docs/models.md says how to add one."""

import json
from collections.abc import Mapping
from importlib import import_module

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.families.base import Family, SavedOptionError
from mmstitch.models.mistral_layout import MistralCheckpoint

# From config.json's model_type to the name of the family's two modules: the one in this package,
# and the one in mmstitch_encoder.towers.families. A key "a+b" also needs the tower's model_type b.
FAMILIES = {
    "deepseek_v41": "deepseek_v41",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "glm46v": "glm4v",
    "glm4v": "glm4v",
    "glm4v_moe": "glm4v",
    "glm_ocr": "glm4v",
    "idefics3": "idefics3",
    "internvl": "internvl",
    "llava": "llava",
    "llava+pixtral": "pixtral",
    "llava_next": "llava_next",
    "mistral3": "pixtral",
    "paddleocr_vl": "paddleocr_vl",
    "phi3_v": "phi3v",
    "qwen2_5_vl": "qwen2_vl",
    "qwen2_vl": "qwen2_vl",
    "qwen3_5": "qwen3_vl",
    "qwen3_5_moe": "qwen3_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "smolvlm": "idefics3",
}

# An argument that a processor was loaded with is saved in the tokenizer's config too. Of our image
# options, transformers then takes these from there, over the image processor's values.
_OPTIONS_IN_TOKENIZER_CONFIG = (
    "crop_to_patches",
    "do_image_splitting",
    "do_pan_and_scan",
    "max_patches",
    "max_pixels",
    "max_soft_tokens",
    "min_patches",
    "min_pixels",
    "pan_and_scan_max_num_crops",
    "pan_and_scan_min_crop_size",
    "pan_and_scan_min_ratio_to_activate",
)
# The same holds for these, which are no options of ours.
_SETTINGS_IN_TOKENIZER_CONFIG = (
    "crop_size",
    "do_normalize",
    "do_rescale",
    "do_resize",
    "image_mean",
    "image_std",
    "max_image_size",
    "resample",
    "rescale_factor",
    "size",
)


def find_family(checkpoint: Checkpoint) -> str:
    """The name of a checkpoint's family. Raises SetupError if it is not supported."""
    if isinstance(checkpoint, MistralCheckpoint):
        return "mistral"  # params.json has no model_type
    model_type = str(checkpoint.config.get("model_type"))
    tower_type = checkpoint.section("vision_config").get("model_type")
    if name := FAMILIES.get(f"{model_type}+{tower_type}") or FAMILIES.get(model_type):
        return name
    raise SetupError(
        f"the model {checkpoint.name!r} has the unsupported type {model_type!r}; "
        f"supported: {', '.join(FAMILIES)} (config.json: model_type)"
    )


def load_family(name: str, checkpoint: Checkpoint, image_options: Mapping[str, str]) -> Family:
    """Call the `load` function of the family's module."""
    module = import_module(f"{__name__}.{name}")
    try:
        family: Family = module.load(checkpoint, image_options)
    except SavedOptionError as error:
        raise SetupError(f"{checkpoint.image_config_source}: {error}") from None
    _require_own_processor(checkpoint, family)
    _require_one_value(checkpoint, family, image_options)
    return family


def _require_own_processor(checkpoint: Checkpoint, family: Family) -> None:
    name = checkpoint.image_config.get("image_processor_type")
    if name and not str(name).startswith(family.image_processors):
        raise SetupError(
            f"{checkpoint.image_config_source}: image_processor_type: {name!r} is not this "
            f"family's, whose name starts with {' or '.join(family.image_processors)}"
        )


def _require_one_value(
    checkpoint: Checkpoint, family: Family, image_options: Mapping[str, str]
) -> None:
    """Raise SetupError if the tokenizer's config has another value of an option that is not set.

    We do not follow that value: an encoder that was given no tokenizer files could not see it.
    """
    saved = checkpoint.read_json("tokenizer_config.json")
    for name in _SETTINGS_IN_TOKENIZER_CONFIG:
        if saved.get(name) not in (None, checkpoint.image_config.get(name)):
            raise SetupError(
                f"tokenizer_config.json: {name}: it differs from the image settings; "
                f"move it to {checkpoint.image_config_source}, or remove it"
            )
    for name, value in family.image_options.model_dump().items():
        if name not in _OPTIONS_IN_TOKENIZER_CONFIG or name in image_options:
            continue
        if saved.get(name) not in (None, value):
            raise SetupError(
                f"tokenizer_config.json: {name}: it is {json.dumps(saved[name])} there, but "
                f"{json.dumps(value)} by the image settings; choose one with --image-options"
            )
