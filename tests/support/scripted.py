"""A tiny Qwen3-VL that thinks and calls tools, for vLLM's parsers to work on.

Given tools, it writes SCRIPT, whatever the question. Without tools it is a random model, whose
answer turns on every token and row.
"""

import torch
import transformers

from tests.support.checkpoints import qwen

CUE = "<cue>"
SCRIPT = [
    "<think>",
    "Red, ",
    "I think.",
    "</think>",
    "I will ",
    "paint it.",
    "<tool_call>",
    '{"name": "paint", ',
    '"arguments": {"input": "r',
    'ed"}}',
    "</tool_call>",
]
# As Qwen3.5's, it can turn thinking off, and takes a system turn only at the start.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% if reasoning_effort %}Effort: {{ reasoning_effort }}\n{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('Too late.') }}{% endif %}"
    "<|im_start|>{{ m.role + '\\n' }}"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.tool_call_id %}[{{ m.tool_call_id }}]{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if p.type == 'image' else p.text }}"
    "{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}"
    "<tool_call>{{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }}</tool_call>"
    "{% endfor %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is false %}{{ '<think></think>\\n' }}"
    f"{{% elif tools %}}{CUE}{{% endif %}}{{% endif %}}"
)


@torch.no_grad()
def scripted(folder):
    """Each piece of the script is a token. Its embedding has a dimension that predicts the next."""
    qwen(folder, "qwen3_vl")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens([CUE, *SCRIPT])
    tokenizer.save_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    inputs, outputs = model.get_input_embeddings().weight, model.lm_head.weight
    ids = tokenizer.convert_tokens_to_ids([CUE, *SCRIPT])
    gain = outputs.std()
    inputs[ids] = outputs[ids] = outputs[:, : len(ids)] = 0
    model.model.language_model.norm.weight[: len(ids)] = 1
    for dimension, following in enumerate([*ids[1:], tokenizer.eos_token_id]):
        inputs[ids[dimension], dimension] = 1e4
        outputs[following, dimension] = gain
    model.save_pretrained(folder)
    return folder
