"""The released checkpoints' vision settings and tensor shapes, without their files."""

import json
import zlib

import torch
import transformers

_TEXT = {"max_position_embeddings": 131072, "num_hidden_layers": 1, "rms_norm_eps": 1e-5}
_PIXTRAL_TOWER = {"model_type": "pixtral", "hidden_act": "silu"}
_GRANITE_PINPOINTS = [[384 * r, 384 * c] for r in range(1, 11) for c in range(1, 10 // r + 1)]


def _phi3(num_crops):
    config = {
        "model_type": "phi3_v",
        "hidden_size": 3072,
        "max_position_embeddings": 131072,
        "img_processor": {"name": "clip_vision_model", "image_dim_out": 1024},
        "embd_layer": {
            "projection_cls": "mlp",
            "use_hd_transform": True,
            "with_learnable_separator": True,
            "hd_transform_order": "sub_glb",
        },
    }
    return config, {"num_crops": num_crops}


def _deepseek(**options):
    vision = {
        "num_hidden_layers": 32,
        "hidden_size": 1024,
        "num_attention_heads": 16,
        "intermediate_size": 2816,
        "patch_size": 14,
        "rope_theta": 10000,
        "downsample_ratio": 3,
        "max_image_tokens": 1024,
        "min_pixels": 295936,
        "max_wh_ratio": None,
    }
    config = {"model_type": "deepseek_v41", "image_token_id": 129264}
    return config | {
        "text_config": _TEXT | {"hidden_size": 5120},
        "vision_config": vision | options,
    }, {}


def _granite(patch_size):
    config = {
        "model_type": "llava_next",
        "image_token_index": 49155,
        "image_grid_pinpoints": _GRANITE_PINPOINTS,
        "vision_feature_layer": [-24, -20, -12, -1],
        "vision_feature_select_strategy": "full",
        "text_config": _TEXT | {"model_type": "granite", "hidden_size": 2048},
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 27,
            "num_attention_heads": 16,
            "image_size": 384,
            "patch_size": patch_size,
        },
    }
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return config, pixels | {
        "size": {"height": 384, "width": 384},
        "image_grid_pinpoints": _GRANITE_PINPOINTS,
    }


# config.json and preprocessor_config.json, by the names of the presets in data/vectors.
PRESETS = {
    "pixtral_12b": (
        {
            "model_type": "llava",
            "image_token_index": 10,
            "vision_feature_layer": -1,
            "vision_feature_select_strategy": "full",
            "text_config": _TEXT | {"model_type": "mistral", "hidden_size": 5120},
            "vision_config": _PIXTRAL_TOWER,
        },
        {"size": {"longest_edge": 1024}},
    ),
    "mistral3": (
        {
            "model_type": "mistral3",
            "text_config": _TEXT | {"model_type": "mistral", "hidden_size": 5120},
            "vision_config": _PIXTRAL_TOWER | {"patch_size": 14, "image_size": 1540},
        },
        {"size": {"longest_edge": 1540}},
    ),
    "num_crops_4": _phi3(4),
    "num_crops_16": _phi3(16),
    "granite_vision_3": _granite(14),
    # Granite Vision 4 is another family, but its geometry is this one's with 12 cells a side.
    "granite_vision_4": _granite(32),
    "llava_1_6": (
        {
            "model_type": "llava_next",
            "text_config": {"model_type": "mistral", "max_position_embeddings": 32768},
            "vision_config": {
                "model_type": "clip_vision_model",
                "hidden_size": 1024,
                "intermediate_size": 4096,
                "num_hidden_layers": 24,
                "num_attention_heads": 16,
                "image_size": 336,
                "patch_size": 14,
            },
        },
        {"size": {"shortest_edge": 336}},
    ),
    "v41_flash": _deepseek(),
    "synthetic_ratio_cap": _deepseek(max_image_tokens=384, min_pixels=147456, max_wh_ratio=8),
}


def write_configs(preset, folder):
    config, image_config = PRESETS[preset]
    (folder / "config.json").write_text(json.dumps(config))
    if image_config:
        (folder / "preprocessor_config.json").write_text(json.dumps(image_config))
    return folder


def vision_shapes(folder):
    """Every vision-side tensor: from transformers' class, or as the released files list them."""
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    if model_type in _LISTED:
        return _LISTED[model_type]()
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        tensors = transformers.AutoModelForImageTextToText.from_config(config).state_dict()
    return {
        n: t.shape for n, t in tensors.items() if "language_model" not in n and "lm_head" not in n
    }


def _layer(name, outputs, *inputs, bias=True):
    return {f"{name}.weight": (outputs, *inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _phi3_shapes():
    clip = {"embeddings.class_embedding": (1024,)}
    clip |= _layer("embeddings.patch_embedding", 1024, 3, 14, 14, bias=False)
    clip |= _layer("embeddings.position_embedding", 577, 1024, bias=False)
    clip |= _layer("pre_layrnorm", 1024) | _layer("post_layernorm", 1024)
    for block in (f"encoder.layers.{index}" for index in range(24)):
        clip |= _layer(f"{block}.layer_norm1", 1024) | _layer(f"{block}.layer_norm2", 1024)
        clip |= _layer(f"{block}.mlp.fc1", 4096, 1024) | _layer(f"{block}.mlp.fc2", 1024, 4096)
        for name in ("q", "k", "v", "out"):
            clip |= _layer(f"{block}.self_attn.{name}_proj", 1024, 1024)
    shapes = {f"img_processor.vision_model.{name}": shape for name, shape in clip.items()}
    shapes |= {"glb_GN": (1, 1, 4096), "sub_GN": (1, 1, 1, 4096)}
    shapes |= _layer("img_projection.0", 3072, 4096) | _layer("img_projection.2", 3072, 3072)
    return {f"model.vision_embed_tokens.{name}": shape for name, shape in shapes.items()}


def _deepseek_shapes():
    shapes = dict.fromkeys(["image_start", "image_newline", "image_end"], (5120,))
    shapes |= _layer("vision.patch_embed.proj", 1024, 588) | {"vision.norm.weight": (1024,)}
    shapes |= _layer("aligner.w1", 5120, 9216) | _layer("aligner.w2", 5120, 5120)
    for block in (f"vision.blocks.{index}" for index in range(32)):
        shapes |= {f"{block}.norm1.weight": (1024,), f"{block}.norm2.weight": (1024,)}
        shapes |= _layer(f"{block}.attn.wqkv", 3072, 1024) | _layer(f"{block}.attn.wo", 1024, 1024)
        shapes |= {f"{block}.mlp.w1.weight": (5632, 1024), f"{block}.mlp.w2.weight": (1024, 2816)}
    return shapes


_LISTED = {"phi3_v": _phi3_shapes, "deepseek_v41": _deepseek_shapes}


class RandomTensors:
    """Stands where a checkpoint's files would, and remembers what was read."""

    def __init__(self, shapes):
        self.shapes, self.names, self.were_read = shapes, shapes.keys(), set()

    def read(self, name):
        self.were_read.add(name)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(self.shapes[name], generator=generator)
        if noise.ndim == 1:
            return 0.1 * noise + name.endswith("weight")
        return noise * noise[0].numel() ** -0.5
