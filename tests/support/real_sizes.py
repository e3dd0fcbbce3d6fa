"""The released checkpoints' vision settings and tensor shapes, without their files."""

import json
import re
import zlib

import torch
import transformers

_TEXT = {"max_position_embeddings": 131072, "num_hidden_layers": 1, "rms_norm_eps": 1e-5}
_PIXTRAL_TOWER = {
    "model_type": "pixtral",
    "hidden_act": "silu",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}
_SIGLIP_400M = {
    "model_type": "siglip_vision_model",
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
}
_CLIP_LARGE = {
    "model_type": "clip_vision_model",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}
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
        "vision_config": _SIGLIP_400M | {"image_size": 384, "patch_size": patch_size},
    }
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return config, pixels | {
        "size": {"height": 384, "width": 384},
        "crop_size": {"height": 384, "width": 384},
        "image_grid_pinpoints": _GRANITE_PINPOINTS,
    }


def _qwen2(model_type, **vision):
    config = {"model_type": model_type, "text_config": _TEXT | {"hidden_size": 3584}}
    config["vision_config"] = {"depth": 32, "num_heads": 16, "patch_size": 14, **vision}
    return config, {"min_pixels": 3136, "max_pixels": 12845056}


def _qwen3(model_type, **vision):
    config = {"model_type": model_type, "text_config": _TEXT | {"hidden_size": 4096}}
    config["vision_config"] = {"depth": 27, "num_heads": 16, "out_hidden_size": 4096, **vision}
    config["vision_config"] |= {"hidden_size": 1152, "intermediate_size": 4304}
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "patch_size": 16}
    return config, pixels | {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}


def _glm(model_type, width, **vision):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [16, 24, 24]}
    text = _TEXT | {"hidden_size": width, "rope_parameters": rope}
    config = {"model_type": model_type, "text_config": text}
    config["vision_config"] = {"depth": 24, "out_hidden_size": width, **vision}
    size = {"shortest_edge": 12544, "longest_edge": 9633792}
    return config, {"image_processor_type": "Glm4vImageProcessor", "size": size}


def _gemma4(width, **vision):
    text = _TEXT | {"hidden_size": width, "hidden_size_per_layer_input": 0}
    vision["num_key_value_heads"] = vision["num_attention_heads"]
    config = {"model_type": "gemma4", "text_config": text, "vision_config": vision}
    return config, {"max_soft_tokens": 280}


# config.json and preprocessor_config.json. The presets in data/vectors have the same names.
PRESETS = {
    "smolvlm_256m": (
        {
            "model_type": "idefics3",
            "scale_factor": 4,
            "text_config": _TEXT | {"hidden_size": 576, "num_attention_heads": 8},
            "vision_config": {
                "hidden_size": 768,
                "intermediate_size": 3072,
                "num_hidden_layers": 12,
                "num_attention_heads": 12,
                "image_size": 512,
                "patch_size": 16,
            },
        },
        {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
    ),
    "qwen2_vl_7b": _qwen2("qwen2_vl", embed_dim=1280, hidden_size=3584),
    "qwen2_5_vl_7b": _qwen2(
        "qwen2_5_vl",
        hidden_size=1280,
        intermediate_size=3420,
        out_hidden_size=3584,
        fullatt_block_indexes=[7, 15, 23, 31],
    ),
    "qwen3_vl_8b": _qwen3("qwen3_vl", deepstack_visual_indexes=[8, 16, 24]),
    "qwen3_5_9b": _qwen3("qwen3_5"),
    "gemma3_4b": (
        {
            "model_type": "gemma3",
            "text_config": _TEXT | {"hidden_size": 2560},
            "vision_config": _SIGLIP_400M
            | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
        },
        {"size": {"height": 896, "width": 896}},
    ),
    "glm_4_1v_9b": _glm("glm4v", 4096, hidden_size=1536, intermediate_size=13696, num_heads=12),
    "glm_ocr": _glm("glm_ocr", 1536, hidden_size=1024, intermediate_size=4096, num_heads=16),
    "paddleocr_vl": (
        {
            "model_type": "paddleocr_vl",
            "text_config": _TEXT | {"hidden_size": 1024},
            "vision_config": _SIGLIP_400M
            | {"model_type": "paddleocr_vl", "image_size": 384, "patch_size": 14},
        },
        {"min_pixels": 147384, "max_pixels": 2822400, "image_mean": 0.5, "image_std": 0.5},
    ),
    "gemma4_e4b": _gemma4(
        2560,
        hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=16,
        num_attention_heads=12,
        use_clipped_linears=True,
    ),
    "gemma4_31b": _gemma4(
        5376, **_SIGLIP_400M | {"model_type": "gemma4_vision"}, head_dim=72, standardize=True
    ),
    "internvl3_5_8b": (
        {
            "model_type": "internvl",
            "text_config": _TEXT | {"model_type": "qwen3", "hidden_size": 4096},
            "vision_config": {
                "hidden_size": 1024,
                "intermediate_size": 4096,
                "num_hidden_layers": 24,
                "num_attention_heads": 16,
                "image_size": [448, 448],
                "patch_size": [14, 14],
                "attention_bias": True,
            },
        },
        {"size": {"height": 448, "width": 448}, "crop_to_patches": True},
    ),
    "pixtral_12b": (
        {
            "model_type": "llava",
            "image_token_index": 10,
            "vision_feature_layer": -1,
            "vision_feature_select_strategy": "full",
            "text_config": _TEXT | {"model_type": "mistral", "hidden_size": 5120},
            "vision_config": _PIXTRAL_TOWER,
        },
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 1024}},
    ),
    "mistral3": (
        {
            "model_type": "mistral3",
            "text_config": _TEXT | {"model_type": "mistral", "hidden_size": 5120},
            "vision_config": _PIXTRAL_TOWER | {"patch_size": 14, "image_size": 1540},
        },
        {"size": {"longest_edge": 1540}, "patch_size": 28},
    ),
    "num_crops_4": _phi3(4),
    "num_crops_16": _phi3(16),
    "granite_vision_3": _granite(14),
    # Granite Vision 4 is another family, but its geometry is this one's with 12 cells a side.
    "granite_vision_4": _granite(32),
    "llava_1_5": (
        {
            "model_type": "llava",
            "text_config": _TEXT | {"model_type": "llama", "hidden_size": 4096},
            "vision_config": _CLIP_LARGE,
        },
        {"image_processor_type": "CLIPImageProcessor", "size": 336, "crop_size": 336},
    ),
    "llava_1_6": (
        {
            "model_type": "llava_next",
            "text_config": _TEXT | {"model_type": "mistral", "hidden_size": 4096},
            "vision_config": _CLIP_LARGE,
        },
        {
            "size": {"shortest_edge": 336},
            "crop_size": {"height": 336, "width": 336},
            "image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]],
        },
    ),
    "v41_flash": _deepseek(),
    "synthetic_ratio_cap": _deepseek(max_image_tokens=384, min_pixels=147456, max_wh_ratio=8),
}


# One preset for each tower.
TOWERS = [
    name
    for name in PRESETS
    if name not in ("num_crops_16", "granite_vision_4", "synthetic_ratio_cap")
]
_TINY = {
    **dict.fromkeys(["hidden_size", "embed_dim", "out_hidden_size", "image_dim_out"], 64),
    **dict.fromkeys(["num_attention_heads", "num_heads", "num_key_value_heads"], 1),
    **dict.fromkeys(["num_hidden_layers", "depth"], 2),
    **dict.fromkeys(["fullatt_block_indexes", "deepstack_visual_indexes"], (0,)),
    "intermediate_size": 64,
}


def write_configs(preset, folder, tiny=False, **tiny_values):
    """A tiny one has the real geometry, and a narrow tower of two blocks."""
    config, image_config = PRESETS[preset]
    (folder / "config.json").write_text(
        json.dumps(_shrunk(config, _TINY | tiny_values) if tiny else config)
    )
    if image_config:
        (folder / "preprocessor_config.json").write_text(json.dumps(image_config))
    return folder


def _shrunk(config, values):
    def shrink(name, value):
        if name == "text_config":
            return value | {"hidden_size": 64}
        if name == "vision_feature_layer" and isinstance(value, list):
            return [-2, -1]
        return _shrunk(value, values) if isinstance(value, dict) else values.get(name, value)

    return {name: shrink(name, value) for name, value in config.items()}


def has_class(folder):
    """Whether transformers has this model."""
    return json.loads((folder / "config.json").read_text())["model_type"] not in _LISTED


def vision_shapes(folder):
    """Every vision-side tensor: from transformers' class, or as the released files list them."""
    config = json.loads((folder / "config.json").read_text())
    if not has_class(folder):
        return _LISTED[config["model_type"]](config)
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        tensors = transformers.AutoModelForImageTextToText.from_config(config).state_dict()
    return {
        n: t.shape for n, t in tensors.items() if not re.search("(language|text)_model|lm_head", n)
    }


def _layer(name, outputs, *inputs, bias=True):
    return {f"{name}.weight": (outputs, *inputs)} | ({f"{name}.bias": (outputs,)} if bias else {})


def _phi3_shapes(config):
    width, text = config["img_processor"]["image_dim_out"], config["hidden_size"]
    clip = {"embeddings.class_embedding": (width,)}
    clip |= _layer("embeddings.patch_embedding", width, 3, 14, 14, bias=False)
    clip |= _layer("embeddings.position_embedding", 577, width, bias=False)
    clip |= _layer("pre_layrnorm", width) | _layer("post_layernorm", width)
    for block in (f"encoder.layers.{index}" for index in range(24 if width == 1024 else 2)):
        clip |= _layer(f"{block}.layer_norm1", width) | _layer(f"{block}.layer_norm2", width)
        clip |= _layer(f"{block}.mlp.fc1", 4 * width, width)
        clip |= _layer(f"{block}.mlp.fc2", width, 4 * width)
        for name in ("q", "k", "v", "out"):
            clip |= _layer(f"{block}.self_attn.{name}_proj", width, width)
    shapes = {f"img_processor.vision_model.{name}": shape for name, shape in clip.items()}
    shapes |= {"glb_GN": (1, 1, 4 * width), "sub_GN": (1, 1, 1, 4 * width)}
    shapes |= _layer("img_projection.0", text, 4 * width) | _layer("img_projection.2", text, text)
    return {f"model.vision_embed_tokens.{name}": shape for name, shape in shapes.items()}


def _deepseek_shapes(config):
    vision, text = config["vision_config"], config["text_config"]["hidden_size"]
    width, mlp = vision["hidden_size"], vision["intermediate_size"]
    shapes = dict.fromkeys(["image_start", "image_newline", "image_end"], (text,))
    shapes |= _layer("vision.patch_embed.proj", width, 588) | {"vision.norm.weight": (width,)}
    shapes |= _layer("aligner.w1", text, 9 * width) | _layer("aligner.w2", text, text)
    for block in (f"vision.blocks.{index}" for index in range(vision["num_hidden_layers"])):
        shapes |= {f"{block}.norm1.weight": (width,), f"{block}.norm2.weight": (width,)}
        shapes |= _layer(f"{block}.attn.wqkv", 3 * width, width)
        shapes |= _layer(f"{block}.attn.wo", width, width)
        shapes |= {f"{block}.mlp.w1.weight": (2 * mlp, width)}
        shapes |= {f"{block}.mlp.w2.weight": (width, mlp)}
    return shapes


_LISTED = {"phi3_v": _phi3_shapes, "deepseek_v41": _deepseek_shapes}


class RandomTensors:
    """Stands where a checkpoint's files would, and remembers what was read."""

    def __init__(self, shapes):
        self.shapes, self.names, self.were_read = shapes, shapes.keys(), set()
        self._drawn = {}

    def read(self, name):
        self.were_read.add(name)
        if name not in self._drawn:
            self._drawn[name] = self._draw(name)
        return self._drawn[name]

    def _draw(self, name):
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(self.shapes[name], generator=generator)
        if noise.ndim == 0:  # a clipped layer's bound
            return torch.tensor(-2.5 if name.endswith("min") else 2.5)
        if name.endswith("self_attn.q_norm.weight"):
            # Gemma 4's, which alone scales attention down. Near 1, each block multiplies rounding.
            return (0.1 * noise + 1) * len(noise) ** -0.5
        if noise.ndim == 1:
            return 0.1 * noise + name.endswith("weight")
        return noise * noise[0].numel() ** -0.5
