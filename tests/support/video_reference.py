"""transformers' processors on videos that have a length, a rate and a size, but no pixels.

Their sampling, sizes, prompts and positions run as they are. Only the steps that touch pixels
need torchvision, and those are replaced by steps that give the right shape.
"""

import sys
from functools import cache, cached_property
from importlib import import_module
from unittest.mock import Mock, patch

import torch
import transformers
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from tests.support.pictures import opened
from tests.support.reference import as_message

# By the start of model_type: the processor, and the module and class of its video processor.
_CLASSES = {
    "qwen2_vl": ("Qwen2VLProcessor", "qwen2_vl", "Qwen2VLVideoProcessor"),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", "qwen2_vl", "Qwen2VLVideoProcessor"),
    "qwen3": ("Qwen3VLProcessor", "qwen3_vl", "Qwen3VLVideoProcessor"),
    "smolvlm": ("SmolVLMProcessor", "smolvlm", "SmolVLMVideoProcessor"),
}


@cache
def _video_module(package):
    """Qwen2-VL's imports torchvision, for its type annotations."""
    names = ["torchvision", "transforms", "v2", "functional"]
    absent = {".".join(names[:end]): Mock() for end in range(1, len(names) + 1)}
    with patch.dict(sys.modules, absent):
        return import_module(f"transformers.models.{package}.video_processing_{package}")


class _WithoutPixels(BaseVideoProcessor):
    """A video is its VideoInfo. `resizes` records each (width, height) that is asked for."""

    def _decode_and_sample_videos(
        self, videos, video_metadata, do_sample_frames, sample_indices_fn
    ):
        frames, metadata = [], []
        for video in self.waiting:
            about = VideoMetadata(video.frame_count, video.fps, *video.size, video.duration)
            # Qwen2-VL's sampler can give an index past the end, which vLLM takes for the last.
            indices = sample_indices_fn(metadata=about).tolist()
            about.frames_indices = [min(index, video.frame_count - 1) for index in indices]
            self.sampled.append(tuple(about.frames_indices))
            frames.append(torch.empty(len(indices), 3, *video.size[::-1], device="meta"))
            metadata.append(about)
        return frames, metadata

    def _prepare_input_videos(self, videos, **_):
        return videos

    def resize(self, image, size, **_):
        self.resizes.append((size.width, size.height))
        return image.new_empty(*image.shape[:-2], size.height, size.width)

    def rescale_and_normalize(self, videos, *_):
        return videos


class VideoReference:
    """`options` are the video processor's own."""

    def __init__(self, folder, **options):
        self.config = transformers.AutoConfig.from_pretrained(folder)
        model_type = self.config.model_type
        (processor, package, name) = next(
            classes for start, classes in _CLASSES.items() if model_type.startswith(start)
        )
        kind = type(name, (getattr(_video_module(package), name), _WithoutPixels), {})
        self.videos = kind.from_dict(kind.get_video_processor_dict(folder)[0] | options)
        self.videos.do_sample_frames = True
        self.videos.fps = self.videos.fps or 2  # as vLLM samples Qwen2-VL

        class Processor(getattr(transformers, processor)):
            def check_argument_for_proper_class(self, *_):
                """Without torchvision, it knows no class of video processor."""

        settings, _ = Processor.get_processor_dict(folder)
        self.processor = Processor(
            transformers.AutoImageProcessor.from_pretrained(folder, backend="pil"),
            transformers.AutoTokenizer.from_pretrained(folder),
            self.videos,
            **{key: settings[key] for key in ("image_seq_len", "chat_template") if key in settings},
        )

    def text(self, chat):
        messages = [as_message(message, None) for message in chat.messages]
        return self.processor.apply_chat_template(messages, add_generation_prompt=True)

    def inputs(self, text, videos, images=()):
        """`text` has placeholders. Afterwards, `self.videos` has `sampled` and `resizes`."""
        self.videos.waiting, self.videos.sampled, self.videos.resizes = videos, [], []
        return self.processor(
            text=[text],
            videos=[torch.empty(1, 3, 1, 1) for _ in videos],
            images=[[opened(image) for image in images]] if images else None,
            add_special_tokens=False,
            return_tensors="pt",
        )

    def position_ids(self, inputs):
        """(3, tokens), for a model with M-RoPE."""
        positions, _ = self._model.get_rope_index(**inputs)
        return positions[:, 0].numpy()

    @cached_property
    def _model(self):
        with torch.device("meta"):
            return transformers.AutoModel.from_config(self.config)
