"""Tiny random checkpoints, saved by transformers in each family's real layout."""

import json
import shutil

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

_CORPUS = [
    "User: What is in this picture? Describe the image, and compare the two images.\n\n",
    "Assistant: The picture shows a red house and the sun.\n\nSystem: Be brief.\n\n",
] * 4

TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "head_dim": 16,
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
    "{% for m in messages %}{{ m.role | capitalize }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}"
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


def byte_level_tokenizer(special_tokens):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def randomise(model, seed):
    """Fresh models have zero biases and unit norms, which would hide a tower that drops them."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 1:
                parameter.copy_(0.2 * noise + name.endswith("weight"))
            else:
                parameter.copy_(noise * parameter[0].numel() ** -0.5)
    return model


def idefics3(folder, seed=0, tile=32, patch=4, longest_edge=96, text_width=32):
    # Like the larger Idefics3 vocabularies, it lacks tokens for some of the tile markers.
    markers = ["<global-img>", "<row_1_col_1>", "<row_1_col_2>", "<row_2_col_1>"]
    special = ["<s>", "<end_of_utterance>", "<fake_token_around_image>", "<image>", *markers]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_level_tokenizer(special),
        bos_token="<s>",
        eos_token="<end_of_utterance>",
    )
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": longest_edge}, max_image_size={"longest_edge": tile}
    )
    merge = 2 if tile // patch % 2 == 0 else 1
    transformers.Idefics3Processor(
        images, tokenizer, (tile // patch // merge) ** 2, IDEFICS3_TEMPLATE
    ).save_pretrained(folder)
    config = transformers.Idefics3Config(
        vision_config=VISION | {"image_size": tile, "patch_size": patch},
        text_config=TEXT | {"vocab_size": len(tokenizer), "hidden_size": text_width},
        image_token_id=3,
        scale_factor=merge,
        pad_token_id=None,
    )
    randomise(transformers.Idefics3ForConditionalGeneration(config), seed).save_pretrained(folder)
    return folder


def altered(source, folder, without=(), **edits):
    """A copy, less some files, with JSON files changed: config=lambda values: ..."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(*without))
    for name, edit in edits.items():
        path = folder / f"{name}.json"
        values = json.loads(path.read_text())
        edit(values)
        path.write_text(json.dumps(values))
    return folder
