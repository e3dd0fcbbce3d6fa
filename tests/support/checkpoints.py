"""Tiny random checkpoints, saved by transformers in each family's real layout."""

import json
import shutil
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken

from tests.support.reference import (
    gemma4_processor,
    internvl_processor,
    pixtral_processor,
    smolvlm_processor,
)
from tests.support.vocabularies import (
    byte_level_tokenizer,
    gemma_tokenizer,
    sentencepiece_tokenizer,
)

TINY = Path(__file__).parents[1] / "data" / "checkpoints"

QWEN = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "head_dim": 32,  # the least that vLLM's kernels take
    "bos_token_id": 0,
    "eos_token_id": 1,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}

IDEFICS3_TEMPLATE = (
    "{{ bos_token }}"
    "{% for tool in tools or [] %}Tool: {{ tool | tojson }}\n{% endfor %}"
    "{% if mood %}Mood: {{ mood }}\n{% endif %}"
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.reasoning_content }}"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def randomise(model, seed):
    """Fresh models have zero biases and unit norms, which would hide a tower that drops them."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            noise = torch.randn(parameter.shape, generator=generator)
            # Sharp attention, so that a language model's answer turns on what it was shown.
            gain = 3 if name.endswith(("q_proj.weight", "q_norm.weight")) else 1
            if parameter.ndim == 1:
                parameter.copy_(gain * (0.2 * noise + name.endswith("weight")))
            else:
                parameter.copy_(gain * noise * parameter[0].numel() ** -0.5)
    return model


def idefics3(
    folder, seed=0, tile=32, patch=4, longest_edge=96, text_width=32, merge=None, classes="Idefics3"
):
    """With `classes` "SmolVLM", SmolVLM2: transformers has classes of that name for it."""
    # Like the larger Idefics3 vocabularies, it lacks tokens for some of the tile markers.
    markers = ["<global-img>", "<row_1_col_1>", "<row_1_col_2>", "<row_2_col_1>"]
    special = ["<s>", "<end_of_utterance>", "<fake_token_around_image>", "<image>", *markers]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(special),
        bos_token="<s>",
        eos_token="<end_of_utterance>",
    )
    images = getattr(transformers, f"{classes}ImageProcessorPil")(
        size={"longest_edge": longest_edge}, max_image_size={"longest_edge": tile}
    )
    merge = merge or (2 if tile // patch % 2 == 0 else 1)
    processor = smolvlm_processor() if classes == "SmolVLM" else transformers.Idefics3Processor
    processor(images, tokenizer, (tile // patch // merge) ** 2, IDEFICS3_TEMPLATE).save_pretrained(
        folder
    )
    if classes == "SmolVLM":
        sizes = {"size": images.size, "max_image_size": images.max_image_size}
        _save_video_config(
            folder, classes, **{n: dict(s) for n, s in sizes.items()}, fps=1, num_frames=64
        )
    config = getattr(transformers, f"{classes}Config")(
        vision_config=VISION | {"image_size": tile, "patch_size": patch},
        text_config=TEXT | {"vocab_size": len(tokenizer), "hidden_size": text_width},
        image_token_id=3,
        scale_factor=merge,
        pad_token_id=None,
    )
    return _save(config, folder, seed)


def _turns_template(image):
    return (
        "{{ bos_token }}{% for m in messages %}[INST]{% for p in m.content %}"
        "{% if p.type == 'image' %}" + image + "{% else %}{{ p.text }}{% endif %}"
        "{% endfor %}[/INST]{% endfor %}"
    )


def pixtral(folder, merge=None, patch=4, longest_edge=64, layer=-1, added_tokens=()):
    """With `merge`, Mistral 3."""
    special = ["<s>", "</s>", "[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(special), bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(list(added_tokens))
    images = transformers.PixtralImageProcessorPil(
        size={"longest_edge": longest_edge}, patch_size=patch
    )
    pixtral_processor()(
        images, tokenizer, patch, merge or 1, _turns_template("[IMG]")
    ).save_pretrained(folder)
    vision = {"model_type": "pixtral", "patch_size": patch, "image_size": longest_edge}
    shared = {
        "text_config": TEXT
        | {"model_type": "mistral", "vocab_size": len(tokenizer), "rms_norm_eps": 1e-2},
        "image_token_index": 4,
        "vision_feature_layer": layer,
    }
    if merge:
        vision |= {"hidden_act": "silu", "rope_theta": 100.0}
        config = transformers.Mistral3Config(
            vision_config=VISION | vision,
            spatial_merge_size=merge,
            tie_word_embeddings=False,
            **shared,
        )
    else:
        config = transformers.LlavaConfig(
            vision_config=VISION | vision, vision_feature_select_strategy="full", **shared
        )
    return _save(config, folder)


def llava(folder, tower="clip_vision_model", layer=-2):
    """The tile is 16 pixels a side, and has 16 rows."""
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=sentencepiece_tokenizer(["<image>"]), bos_token="<s>", eos_token="</s>"
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    has_class_token = tower == "clip_vision_model"
    strategy = "default" if has_class_token else "full"
    transformers.LlavaProcessor(
        images,
        tokenizer,
        4,
        strategy,
        _turns_template("<image>{{ '\\n' }}"),
        num_additional_image_tokens=int(has_class_token),
    ).save_pretrained(folder)
    config = transformers.LlavaConfig(
        vision_config=VISION
        | {"model_type": tower, "image_size": 16, "patch_size": 4, "num_hidden_layers": 3},
        text_config=TEXT | {"model_type": "llama", "vocab_size": len(tokenizer)},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=layer,
        vision_feature_select_strategy=strategy,
    )
    return _save(config, folder)


def llava_next(folder, tower="clip_vision_model", layer=-2, tile=16, text="llama"):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=sentencepiece_tokenizer(["<image>"]), bos_token="<s>", eos_token="</s>"
    )
    grids = [(1, 2), (2, 1), (2, 2), (3, 1), (1, 3), (1, 1), (2, 3)]
    pinpoints = [[rows * tile, columns * tile] for rows, columns in grids]
    images = transformers.LlavaNextImageProcessorPil(
        size={"shortest_edge": tile},
        crop_size={"height": tile, "width": tile},
        image_grid_pinpoints=pinpoints,
    )
    has_class_token = tower == "clip_vision_model"
    strategy = "default" if has_class_token else "full"
    transformers.LlavaNextProcessor(
        images,
        tokenizer,
        4,
        strategy,
        _turns_template("<image>{{ '\\n' }}"),
        num_additional_image_tokens=int(has_class_token),
    ).save_pretrained(folder)
    language = {"model_type": text, "vocab_size": len(tokenizer)}
    if text == "granite":
        language |= {"embedding_multiplier": 3.0, "logits_scaling": 2.0}
    config = transformers.LlavaNextConfig(
        vision_config=VISION
        | {"model_type": tower, "image_size": tile, "patch_size": 4, "num_hidden_layers": 4},
        text_config=TEXT | language,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=pinpoints,
        vision_feature_layer=layer,
        vision_feature_select_strategy=strategy,
    )
    return _save(config, folder)


def phi3v(folder):
    """The stored vision side and text table, with a small vocabulary and a language model."""
    shutil.copytree(TINY / "phi3v", folder, dirs_exist_ok=True)
    roles = [f"<|{name}|>" for name in ("system", "user", "assistant", "end", "endoftext", "image")]
    sentencepiece_tokenizer(roles).save(str(folder / "tokenizer.json"))
    template = (
        "{% for m in messages %}{{ '<|' + m.role + '|>\\n' + m.content + '<|end|>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
    )
    (folder / "chat_template.jinja").write_text(template)
    tensors = randomise(transformers.Phi3ForCausalLM(phi3_config(folder)), 0).state_dict()
    save_file(
        tensors | load_file(TINY / "phi3v" / "model.safetensors"), folder / "model.safetensors"
    )
    return folder


def phi3_config(folder):
    values = json.loads((folder / "config.json").read_text())
    del values["model_type"]
    return transformers.Phi3Config(**values)


def deepseek(folder, image_token="<｜deepseek_image｜>"):
    """The stored vision side, with a small vocabulary. As in the real one, no role is special."""
    shutil.copytree(TINY / "deepseek_v41", folder, dirs_exist_ok=True)
    tokenizer = byte_level_tokenizer(
        ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", image_token]
    )
    plain = ["<｜System｜>", "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"]
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in plain])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"image_token_id": 2}))
    return folder


QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if p.type == 'image' else p.text }}"
    "{{ '<|vision_start|><|video_pad|><|vision_end|>' if p.type == 'video' }}"
    "{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def _qwen_settings(model_type, width):
    """(vision_config, text_config). Windows are 3 cells a side."""
    vision = {"depth": 4, "num_heads": 2, "patch_size": 4}
    wide = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": width}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    text = TEXT | {"hidden_size": width, "intermediate_size": 2 * width, "rope_parameters": rope}
    if model_type.startswith("qwen2"):  # their heads are as wide as the model, divided among them
        del text["head_dim"]
        text["num_attention_heads"] = width // 32
    if model_type == "qwen2_vl":
        return vision | {"embed_dim": 32, "mlp_ratio": 2, "hidden_size": width}, text
    if model_type == "qwen2_5_vl":
        return vision | wide | {"window_size": 24, "fullatt_block_indexes": [1, 3]}, text
    vision |= wide | {"num_position_embeddings": 49}
    rope["mrope_interleaved"] = True
    text["num_hidden_layers"] = 3
    if model_type.endswith("moe"):
        text |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        text["norm_topk_prob"] = True  # vLLM reads it
    if model_type.startswith("qwen3_vl"):
        return vision | {"deepstack_visual_indexes": [0, 2]}, text
    rope |= {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    text |= {f"linear_{part}_head_dim": 128 for part in ("key", "value")}  # as vLLM needs
    text |= {f"linear_num_{part}_heads": 2 for part in ("key", "value")}
    text["layer_types"] = ["full_attention", "linear_attention", "full_attention"]
    return vision, text | {"shared_expert_intermediate_size": 32}


def qwen(folder, model_type, width=64):
    """Cells are 8 pixels a side, and an image has from 4 to 60 of them."""
    names = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer([f"<|{name}|>" for name in names]),
        eos_token="<|im_end|>",
    )
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE)
    transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 4 * 64, "longest_edge": 60 * 64}, patch_size=4
    ).save_pretrained(folder)
    if model_type.startswith("qwen3"):  # whose budget is for a whole video
        size = {"shortest_edge": 16 * 64, "longest_edge": 600 * 64}
        _save_video_config(folder, "Qwen3VL", size=size, patch_size=4)
    vision, text = _qwen_settings(model_type, width)
    config = transformers.AutoConfig.for_model(
        model_type,
        vision_config=vision,
        text_config=text | {"vocab_size": len(tokenizer), "tie_word_embeddings": False},
        vision_start_token_id=2,
        vision_end_token_id=3,
        image_token_id=4,
        video_token_id=5,
    )
    return _save(config, folder, seed=1)


GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role + '\\n' }}"
    "{% for p in m.content %}{{ '<start_of_image>' if p.type == 'image' else p.text }}{% endfor %}"
    "{{ '<end_of_turn>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"
)


def gemma3(folder):
    """A view is 32 pixels a side, and has 16 rows."""
    named = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=gemma_tokenizer(["<start_of_turn>", "<end_of_turn>", *named.values()]),
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens={f"{name}_token": token for name, token in named.items()},
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    transformers.Gemma3Processor(images, tokenizer, GEMMA_TEMPLATE, 16).save_pretrained(folder)
    text = {"vocab_size": len(tokenizer), "sliding_window": 24, "query_pre_attn_scalar": 32}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "pad_token_id": None}
    config = transformers.Gemma3Config(
        vision_config=VISION | {"image_size": 32, "patch_size": 4, "vision_use_head": False},
        text_config=TEXT | text | {"tie_word_embeddings": False},
        mm_tokens_per_image=16,
        tie_word_embeddings=False,
        **{f"{n}_token_index": tokenizer.convert_tokens_to_ids(t) for n, t in named.items()},
    )
    return _save(config, folder)


def _tokenizer(special, **named):
    """A byte-level vocabulary: BOS, EOS, the other `special` tokens, and those with a name."""
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer([*special, *named.values()]),
        bos_token=special[0],
        eos_token=special[1],
        extra_special_tokens=named,
    )


def internvl(folder, vision=(), **settings):
    """A tile is 16 pixels a side and has 4 rows. An image has up to 6, and its whole view."""
    tokenizer = _tokenizer(
        ["<s>", "</s>", "[INST]", "[/INST]"],
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    # As in the released files, crop_to_patches is saved as false.
    images = transformers.GotOcr2ImageProcessorPil(size={"height": 16, "width": 16}, max_patches=6)
    rows = int(4 * settings.get("downsample_ratio", 0.5)) ** 2
    template = _turns_template("<IMG_CONTEXT>{{ '\\n' }}").replace(
        "{% else %}", "{% elif p.type == 'video' %}<video>{{ '\\n' }}{% else %}"
    )
    internvl_processor()(images, tokenizer, rows, template).save_pretrained(folder)
    _save_video_config(folder, "InternVL", size={"height": 16, "width": 16})
    tower = {"image_size": 16, "patch_size": 4, "attention_bias": True}
    config = transformers.InternVLConfig(
        vision_config=VISION | tower | dict(vision),
        text_config=TEXT | {"model_type": "qwen3", "vocab_size": len(tokenizer)},
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=rows,
        tie_word_embeddings=False,
        **settings,
    )
    return _save(config, folder)


def _with_rope_theta(vision):
    """transformers saves a tower's rope_theta inside rope_parameters."""
    theta = vision.pop("rope_theta", 10000.0)
    return vision | {"rope_parameters": {"rope_type": "axial", "rope_theta": theta}}


def glm(folder, model_type, vision=()):
    """Cells are 8 pixels a side, and an image has from 4 to 60 of them."""
    keys = ["image_start", "image_end", "image", "video_start", "video_end", "video"]
    marks = ["begin_of_{}", "end_of_{}", "{}"]
    tokens = [f"<|{mark.format(kind)}|>" for kind in ("image", "video") for mark in marks]
    tokenizer = _tokenizer(["<s>", "</s>", "[INST]", "[/INST]", *tokens])
    tokenizer.save_pretrained(folder)
    Path(folder, "chat_template.jinja").write_text(
        _turns_template("<|begin_of_image|><|image|><|end_of_image|>")
    )
    tower = {"depth": 2, "num_heads": 2, "patch_size": 4, "image_size": 20}
    tower |= {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": 64} | dict(vision)
    classes = "Glm46V" if model_type in ("glm46v", "glm_ocr") else "Glm4v"
    cells = {"patch_size": 4, "merge_size": tower.get("spatial_merge_size", 2)}
    cells["temporal_patch_size"] = tower.get("temporal_patch_size", 2)
    cells["size"] = {"shortest_edge": 2 * 4 * 64, "longest_edge": 2 * 60 * 64}
    # Without these two, vLLM's own route does not normalise the pixels.
    cells |= {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
    cells["processor_class"] = f"{classes}Processor"
    images = {"image_processor_type": f"{classes}ImageProcessor"} | cells
    Path(folder, "preprocessor_config.json").write_text(json.dumps(images))
    _save_video_config(folder, classes, **cells)
    rope = {"rope_type": "default", "rope_theta": 100.0}
    rope |= {"partial_rotary_factor": 0.5, "mrope_section": [2, 3, 3]}
    text = TEXT | {"hidden_size": 64, "vocab_size": len(tokenizer), "rope_parameters": rope}
    text["attention_bias"] = model_type != "glm_ocr"  # vLLM reads it
    if model_type == "glm_ocr":
        rope |= {"partial_rotary_factor": 1.0, "mrope_section": [4, 6, 6]}
        text["intermediate_size"] = 3 * 64  # vLLM takes it for the projector's too
    if model_type == "glm4v_moe":
        text |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        text["use_qk_norm"] = False  # vLLM reads it
    config = transformers.AutoConfig.for_model(
        model_type,
        vision_config=_with_rope_theta(tower),
        text_config=text,
        **{f"{key}_token_id": number for number, key in enumerate(keys, start=4)},
    )
    return _save(config, folder)


def paddleocr_vl(folder, **vision):
    """Cells are 8 pixels a side, and an image has from 4 to 60 of them."""
    marks = ["<|IMAGE_START|>", "<|IMAGE_END|>", "<|video_pad|>"]
    tokenizer = _tokenizer(
        ["<s>", "</s>", "[INST]", "[/INST]", *marks], image_token="<|IMAGE_PLACEHOLDER|>"
    )
    tokenizer.save_pretrained(folder)
    Path(folder, "chat_template.jinja").write_text(
        _turns_template("<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>")
    )
    transformers.PaddleOCRVLImageProcessorPil(
        size={"shortest_edge": 4 * 64, "longest_edge": 60 * 64},
        patch_size=4,
        merge_size=vision.get("spatial_merge_size", 2),
    ).save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    text = {"vocab_size": len(tokenizer), "rope_parameters": rope, "tie_word_embeddings": False}
    config = transformers.PaddleOCRVLConfig(
        vision_config=_with_rope_theta(VISION | {"image_size": 22, "patch_size": 4} | vision),
        text_config=TEXT | text,
        vision_start_token_id=4,
        vision_end_token_id=5,
        video_token_id=6,
        image_token_id=7,
        tie_word_embeddings=False,
    )
    return _save(config, folder)


GEMMA4_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m.role + '\\n' }}{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<|' + p.type + '|>' }}{% endfor %}{{ '<turn|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|turn>model\\n' }}{% endif %}"
)


def gemma4(folder, small=False, **vision):
    """Cells are 6 pixels a side, and an image has up to 70. `small` is E2B's and E4B's design."""
    named = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"}
    named |= {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=gemma_tokenizer(["<|turn>", "<turn|>", *named.values()]),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<s>",
        extra_special_tokens={f"{name}_token": token for name, token in named.items()},
    )
    tower = {"patch_size": 2, "pooling_kernel_size": 3, "position_embedding_size": 420}
    tower |= {"num_key_value_heads": 2, "head_dim": 16, "rope_theta": 100.0}
    tower["default_output_length"] = 70  # vLLM reads it
    tower |= {"use_clipped_linears": small, "standardize": not small} | vision
    cells = {name: tower[name] for name in ("patch_size", "pooling_kernel_size")}
    images = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70, **cells)
    audio = transformers.Gemma4AudioFeatureExtractor()
    gemma4_processor()(audio, images, tokenizer, GEMMA4_TEMPLATE).save_pretrained(folder)
    _save_video_config(folder, "Gemma4", num_frames=6, **cells)
    text = {"vocab_size": len(tokenizer), "global_head_dim": 64, "sliding_window": 48}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "tie_word_embeddings": False}
    if small:
        text |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": len(tokenizer)}
        text |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
        text["layer_types"] *= 2
    else:
        text |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(t) for name, t in named.items()}
    config = transformers.Gemma4Config(
        vision_config=_with_rope_theta(VISION | tower),
        text_config=TEXT | text,
        tie_word_embeddings=False,
        **ids,
    )
    _save(config, folder)
    _randomise_gemma4(Path(folder, "model.safetensors"))
    return folder


def _randomise_gemma4(path):
    """Its bounds and statistics are buffers, which `randomise` leaves. These bounds do clip."""
    tensors, generator = load_file(path), torch.Generator().manual_seed(0)
    for name, tensor in sorted(tensors.items()):
        noise = torch.rand(tensor.shape, generator=generator)
        if name.endswith(("put_min", "put_max")):
            # As in the released files, most layers that read one input clip it alike.
            size = 2.0 if "input" in name and "v_proj" not in name else 1 + noise
            tensor.fill_(-size if name.endswith("min") else size)
        elif name.endswith(("std_bias", "std_scale")):
            tensor.copy_(0.5 + noise)
        elif name.endswith("q_norm.weight"):
            tensor /= 8  # Gemma 4 does not scale attention down, so it is sharp enough already
        elif name.endswith("position_embedding_table"):
            tensor.copy_(noise - 0.5)
    # No answer has a byte past ASCII: broken UTF-8 decodes otherwise in a stream than as a whole.
    tensors["lm_head.weight"][2 + 0x80 : 2 + 0x100] = 0
    save_file(tensors, path, {"format": "pt"})


def _save_video_config(folder, classes, **values):
    values["video_processor_type"] = f"{classes}VideoProcessor"
    Path(folder, "video_preprocessor_config.json").write_text(json.dumps(values))


def _save(config, folder, seed=0):
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model, seed).save_pretrained(folder)
    return folder


BUILDERS = {
    "idefics3": idefics3,
    "smolvlm": partial(idefics3, classes="SmolVLM"),
    "pixtral": pixtral,
    "mistral3": partial(pixtral, merge=2),
    "llava": llava,
    "llava_next": llava_next,
    # As in the real one, a tile has an odd number of patches a side, and some pixels to spare.
    "granite": partial(
        llava_next, tower="siglip_vision_model", layer=[-2, 0, 1, -1], tile=22, text="granite"
    ),
    "phi3v": phi3v,
    "deepseek_v41": deepseek,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "internvl": internvl,
    "paddleocr_vl": paddleocr_vl,
    **{name: partial(glm, model_type=name) for name in ("glm4v", "glm_ocr")},
    **{name: partial(qwen, model_type=name) for name in QWEN},
}


def with_tensors(source, folder, edit):
    """A copy whose tensors, by name, `edit` has changed."""
    altered(source, folder)
    tensors = load_file(source / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


def as_released(source, folder):
    """transformers 5 saves CLIP and SigLIP without the level that the hub's checkpoints have."""

    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)

    return with_tensors(source, folder, rename)


def altered(source, folder, without=(), **edits):
    """A copy, less some files, with JSON files changed: config=lambda values: ..."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(*without))
    for name, edit in edits.items():
        path = folder / f"{name}.json"
        values = json.loads(path.read_text())
        edit(values)
        path.write_text(json.dumps(values))
    return folder


def with_image_settings(source, folder, **settings):
    """A copy with these keys set in the image processor's config, in whichever file that is."""
    if (source / "preprocessor_config.json").exists():
        return altered(source, folder, preprocessor_config=lambda c: c.update(settings))
    return altered(source, folder, processor_config=lambda c: c["image_processor"].update(settings))
