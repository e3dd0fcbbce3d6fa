"""Checkpoints in saved forms that release 0.1 read rightly. Their files are the same everywhere."""

import json
import math

import torch
from safetensors.torch import save_file

from tests.support.real_sizes import vision_shapes, write_configs

BUDGET = {"min_pixels": 6272, "max_pixels": 401408}
EDGES = {"shortest_edge": 3136, "longest_edge": 802816}
# By name: a preset, the keys to set in its image processor's config, and how its files are laid.
FORMS = {
    "qwen, edges": ("qwen2_5_vl_7b", {"size": EDGES, **dict.fromkeys(BUDGET)}, "whole"),
    "qwen, no size": ("qwen2_vl_7b", {"size": None, **BUDGET}, "whole"),
    "qwen, the budget inside and beside": ("qwen2_vl_7b", {"size": BUDGET, **BUDGET}, "whole"),
    "qwen, edges outranked": ("qwen3_vl_8b", {"size": EDGES | BUDGET, **BUDGET}, "shards"),
    "qwen, nested": ("qwen3_5_9b", {}, "nested"),
    "smolvlm, nested": ("smolvlm_256m", {}, "nested"),
    "smolvlm, shards": ("smolvlm_256m", {"do_image_splitting": False}, "shards"),
    "smolvlm, an index of the whole file": ("smolvlm_256m", {}, "indexed"),
    "gemma, null switches": ("gemma3_4b", {"do_pan_and_scan": None}, "shards"),
    "llava, numbers for sizes": ("llava_1_6", {"size": 336, "crop_size": 336}, "whole"),
    "pixtral": ("pixtral_12b", {"size": {"longest_edge": 512}}, "nested"),
    "mistral, both layouts": ("mistral3", {}, "both layouts"),
}


def _ramp(name, shape):
    """Values that differ by tensor and by place, and that every dtype holds exactly."""
    steps = (torch.arange(math.prod(shape)) + sum(name.encode())) % 61
    return (steps / 64).view(tuple(shape))


def write_form(form, folder):
    preset, settings, files = FORMS[form]
    write_configs(preset, folder, tiny=True)
    tensors = {name: _ramp(name, shape) for name, shape in vision_shapes(folder).items()}

    path = folder / "preprocessor_config.json"
    image_config = json.loads(path.read_text()) | settings
    path.write_text(json.dumps(image_config))
    if files == "nested":
        path.unlink()
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": image_config}))
    if files == "both layouts":
        (folder / "params.json").write_text(json.dumps({"dim": 64}))

    shards = dict.fromkeys(tensors, "model.safetensors")
    if files == "shards":
        shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({n: t for n, t in tensors.items() if shards[n] == shard}, folder / shard)
    if files in ("shards", "indexed"):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder
