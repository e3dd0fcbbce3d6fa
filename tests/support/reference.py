"""transformers, as the judge of our IDs, embeddings and answers."""

import sys
from functools import cache, cached_property
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import transformers

from mmstitch import Chat, ImagePart
from mmstitch.types.prompt import VideoPart
from tests.support.pictures import opened

FLOAT32_PARITY = 1e-4


@cache
def pixtral_processor():
    """It imports one function from the torchvision image processor. The Pillow one has it too."""
    package = "transformers.models.pixtral"
    pillow = import_module(f"{package}.image_processing_pil_pixtral")
    with patch.dict(sys.modules, {f"{package}.image_processing_pixtral": pillow}):
        return import_module(f"{package}.processing_pixtral").PixtralProcessor


def qwen_processor(model_type):
    """Without its video processor, which would need torchvision."""
    generation = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(model_type, "Qwen3VL")

    return _without_video(getattr(transformers, f"{generation}Processor"))


def _without_video(parent):
    class Processor(parent):
        def __init__(self, image_processor, tokenizer, chat_template=None, **_):
            super().__init__(image_processor, tokenizer, None, chat_template=chat_template)

    return Processor


def smolvlm_processor():
    """Without its video processor, which would need torchvision."""

    class SmolVLMProcessor(transformers.SmolVLMProcessor):
        def __init__(self, image_processor, tokenizer, image_seq_len, chat_template=None, **_):
            super().__init__(image_processor, tokenizer, None, image_seq_len, chat_template)
            # It reads these for any chat.
            self.video_processor = SimpleNamespace(num_frames=None, fps=None)

    return SmolVLMProcessor


def internvl_processor():
    """Without its video processor, which would need torchvision."""

    class InternVLProcessor(transformers.InternVLProcessor):
        def __init__(self, image_processor, tokenizer, image_seq_length, chat_template=None, **_):
            super().__init__(image_processor, tokenizer, None, image_seq_length, chat_template)

    return InternVLProcessor


def glm_processor(model_type):
    """Without its video processor, which would need torchvision."""
    generation = "Glm4v" if model_type.startswith("glm4v") else "Glm46V"
    return _without_video(getattr(transformers, f"{generation}Processor"))


def gemma4_processor():
    """Without its video processor, which would need torchvision."""

    class DropsVideo(transformers.ProcessorMixin):
        def __init__(self, video_processor, **parts):
            super().__init__(**parts)

    class Gemma4Processor(transformers.Gemma4Processor, DropsVideo):
        def __init__(self, feature_extractor, image_processor, tokenizer, chat_template=None, **_):
            super().__init__(feature_extractor, image_processor, tokenizer, None, chat_template)

    return Gemma4Processor


def processor_class(config):
    if config.vision_config.model_type == "pixtral" and config.model_type != "llava_next":
        return pixtral_processor()
    if config.model_type.startswith("qwen"):
        return qwen_processor(config.model_type)
    if config.model_type == "smolvlm":
        return smolvlm_processor()
    if config.model_type == "internvl":
        return internvl_processor()
    if config.model_type.startswith("glm"):
        return glm_processor(config.model_type)
    if config.model_type == "gemma4":
        return gemma4_processor()
    return transformers.AutoProcessor


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


class Reference:
    def __init__(self, model, dtype=torch.float32, **image_options):
        self.name, self.dtype = str(model), dtype
        kind = processor_class(transformers.AutoConfig.from_pretrained(self.name))
        self.processor = kind.from_pretrained(self.name)
        self.processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
            self.name, backend="pil", **image_options
        )

    @cached_property
    def model(self):
        return transformers.AutoModelForImageTextToText.from_pretrained(self.name, dtype=self.dtype)

    def inputs(self, chat, images, sanitize=False, **processor_kwargs):
        """`images` are files' bytes or Pillow images."""
        if isinstance(chat, str):
            chat = Chat.question(chat, len(images))
        images = [opened(image) if isinstance(image, bytes) else image for image in images]
        return self.processor.apply_chat_template(
            [as_message(message, images) for message in chat.messages],
            tools=list(chat.tools) or None,
            add_generation_prompt=chat.add_generation_prompt,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            sanitize_control_tokens=sanitize,
            processor_kwargs=processor_kwargs,
            **chat.template_arguments,
        )

    def token_ids(self, chat, images=(), sanitize=False, **processor_kwargs):
        return self.inputs(chat, images, sanitize, **processor_kwargs)["input_ids"][0].tolist()

    def text(self, chat):
        return self.processor.apply_chat_template(
            [as_message(message, None) for message in chat.messages], add_generation_prompt=True
        )

    @torch.inference_mode()
    def embedding(self, image, **processor_kwargs):
        """The rows that the language model reads at the image's positions, with any levels."""
        inputs = self.inputs("", [image], **processor_kwargs).to(self.dtype)

        class Seen(Exception):
            pass

        def intercept(module, args, kwargs):
            raise Seen(kwargs["inputs_embeds"], kwargs.get("deepstack_visual_embeds") or [])

        with self.model.get_decoder().register_forward_pre_hook(intercept, with_kwargs=True):
            try:
                self.model(**inputs)
            except Seen as seen:
                states, levels = seen.args
        rows = states[inputs["input_ids"] == self.model.config.image_token_id]
        return torch.cat([rows, *levels], dim=1).float().numpy()

    def greedy(self, chat, images, max_tokens, **processor_kwargs):
        return self.generate(
            chat, images, processor_kwargs, do_sample=False, max_new_tokens=max_tokens
        )

    def generate(self, chat, images, processor_kwargs=(), **options):
        """The new tokens, and their text."""
        inputs = self.inputs(chat, images, **dict(processor_kwargs))
        output = self.model.generate(**inputs, **options)
        ids = output[0, inputs["input_ids"].shape[1] :].tolist()
        return ids, self.processor.tokenizer.decode(ids, skip_special_tokens=True)


def as_message(message, images):
    def part(part):
        if isinstance(part, VideoPart):
            return {"type": "video"}
        if not isinstance(part, ImagePart):
            return {"type": "text", "text": part}
        return {"type": "image"} | ({"image": images[part.index]} if images else {})

    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in message.tool_calls
    ]
    return {
        "role": message.role,
        "content": list(map(part, message.parts)),
        "tool_calls": calls or None,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning,
    }
