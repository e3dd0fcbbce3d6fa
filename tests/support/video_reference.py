"""transformers' processors and models on videos, without torchvision and torchcodec.

Their sampling, sizes, prompts, positions and patches run as they are. A file is decoded whole by
PyAV, and the torch call that torchvision makes stands in for its resize. A video may also be only
a VideoInfo: it then has a length, a rate and a size, but no pixels.
"""

import builtins
import sys
from copy import deepcopy
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from unittest.mock import Mock, patch

import numpy as np
import torch
import transformers
from PIL.Image import Resampling
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from mmstitch import Chat, Size
from mmstitch.media.video.scan import scan
from tests.support.clips import played
from tests.support.pictures import opened
from tests.support.reference import as_message

# By the start of model_type: the processor, and the module and class of its video processor.
_CLASSES = {
    "gemma4": ("Gemma4Processor", "gemma4", "Gemma4VideoProcessor"),
    "internvl": ("InternVLProcessor", "internvl", "InternVLVideoProcessor"),
    "qwen2_vl": ("Qwen2VLProcessor", "qwen2_vl", "Qwen2VLVideoProcessor"),
    "qwen2_5_vl": ("Qwen2_5_VLProcessor", "qwen2_vl", "Qwen2VLVideoProcessor"),
    "qwen3": ("Qwen3VLProcessor", "qwen3_vl", "Qwen3VLVideoProcessor"),
    "smolvlm": ("SmolVLMProcessor", "smolvlm", "SmolVLMVideoProcessor"),
}


@cache
def _video_module(package):
    """Some import torchvision for their type annotations. Gemma 4's names it without that."""
    names = ["torchvision", "transforms", "v2", "functional"]
    absent = {".".join(names[:end]): Mock() for end in range(1, len(names) + 1)}
    with patch.dict(sys.modules, absent), patch.object(builtins, "tvF", Mock(), create=True):
        return import_module(f"transformers.models.{package}.video_processing_{package}")


@dataclass
class Sampled:
    """Frames that a client has sampled, as image files, and the metadata that it gives."""

    images: list[bytes]
    fps: float
    frames_indices: list[int]
    total_num_frames: int
    duration: float

    def description(self):
        return {name: value for name, value in vars(self).items() if name != "images"}

    def pixels(self):
        frames = np.stack([opened(image).convert("RGB") for image in self.images])
        return torch.from_numpy(frames).permute(0, 3, 1, 2).contiguous()


class _WithoutTorchvision(BaseVideoProcessor):
    """A video is a file, its VideoInfo, or Sampled. `resizes` has each (width, height) asked."""

    def _decode_and_sample_videos(
        self, videos, video_metadata, do_sample_frames, sample_indices_fn
    ):
        frames, metadata = [], []
        for given in self.waiting:
            if isinstance(given, Sampled):
                frames.append(given.pixels())
                metadata.append(VideoMetadata(**deepcopy(given.description())))
                continue
            video = scan(given) if isinstance(given, bytes) else given
            about = VideoMetadata(video.frame_count, video.fps, *video.size, video.duration)
            # Qwen2-VL's sampler can give an index past the end, which vLLM takes for the last.
            indices = sample_indices_fn(metadata=about).tolist()
            about.frames_indices = [min(index, video.frame_count - 1) for index in indices]
            self.sampled.append(tuple(about.frames_indices))
            if isinstance(given, bytes):
                frames.append(self.read_frames(given, video, about.frames_indices))
            else:
                frames.append(torch.empty(len(indices), 3, *video.size[::-1], device="meta"))
            metadata.append(about)
        return frames, metadata

    def read_frames(self, file, video, indices):
        shown = played(file)
        assert len(shown) == video.frame_count
        sampled = np.stack([shown[index] for index in indices])
        return torch.from_numpy(sampled).permute(0, 3, 1, 2).contiguous()

    def _prepare_input_videos(self, videos, **_):
        return videos

    def resize(self, image, size, resample=None, **_):
        self.resizes.append((size.width, size.height))
        shape = (*image.shape[:-2], size.height, size.width)
        if image.is_meta:
            return image.new_empty(shape)
        mode = Resampling(resample).name.lower()
        frames = image.flatten(0, -4)
        resized = torch.nn.functional.interpolate(frames, shape[-2:], mode=mode, antialias=True)
        return resized.reshape(shape)

    def rescale_and_normalize(self, videos, do_rescale, factor, do_normalize, mean, std):
        if videos.is_meta:
            return videos
        assert do_rescale
        assert do_normalize
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (mean, std))
        return (videos.float() * factor - mean) / std


class _AsInVllm:
    """For Gemma 4 and InternVL, whose frames vLLM chooses itself: 32 at even steps, or fewer."""

    def sample_frames(self, metadata, num_frames=None, **_):
        total = metadata.total_num_frames
        counts = [total, num_frames or 32]
        if self.fps:
            counts.append(max(1, int(metadata.duration * self.fps)))
        return np.linspace(0, total - 1, min(counts), dtype=int)

    def aspect_ratio_preserving_resize(self, video, resample, **budget):
        """Gemma 4's, which would call torchvision itself."""
        fit = _video_module("gemma4").get_aspect_ratio_preserving_size
        height, width = fit(*video.shape[-2:], **budget)
        return self.resize(video, Size(width, height), resample)


class VideoReference:
    """`options` are the video processor's own."""

    def __init__(self, folder, **options):
        self.folder = folder
        self.config = transformers.AutoConfig.from_pretrained(folder)
        model_type = self.config.model_type
        (processor, package, name) = next(
            classes for start, classes in _CLASSES.items() if model_type.startswith(start)
        )
        sampling = (_AsInVllm,) if package in ("gemma4", "internvl") else ()
        bases = (*sampling, getattr(_video_module(package), name), _WithoutTorchvision)
        kind = type(name, bases, {})
        self.videos = kind.from_dict(kind.get_video_processor_dict(folder)[0] | options)
        self.videos.do_sample_frames = True
        if not sampling:
            self.videos.fps = self.videos.fps or 2  # as vLLM samples Qwen2-VL

        class Processor(getattr(transformers, processor)):
            def check_argument_for_proper_class(self, *_):
                """Without torchvision, it knows no class of video processor."""

        settings, _ = Processor.get_processor_dict(folder)
        keys = ("image_seq_len", "image_seq_length", "chat_template")
        audio = [transformers.Gemma4AudioFeatureExtractor()] if package == "gemma4" else []
        self.processor = Processor(
            *audio,
            transformers.AutoImageProcessor.from_pretrained(folder, backend="pil"),
            transformers.AutoTokenizer.from_pretrained(folder),
            self.videos,
            **{key: settings[key] for key in keys if key in settings},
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

    @cached_property
    def model(self):
        kind = transformers.AutoModelForImageTextToText
        return kind.from_pretrained(self.folder, dtype=torch.float32)

    @torch.inference_mode()
    def embedding(self, file):
        """The rows that the language model reads at a video's positions, with any levels."""
        inputs = self.inputs(self.text(Chat.question("", 0, 1)), [file])
        seen = {}

        def record(module, args, kwargs):
            seen.update(kwargs)

        with self.model.get_decoder().register_forward_pre_hook(record, with_kwargs=True):
            self.model(**inputs)
        row_token = getattr(self.config, "video_token_id", self.config.image_token_id)
        rows = seen["inputs_embeds"][inputs["input_ids"] == row_token]
        return torch.cat([rows, *(seen.get("deepstack_visual_embeds") or [])], dim=1).numpy()

    def greedy(self, chat, videos, max_tokens, images=()):
        """The new tokens, and their text."""
        inputs = self.inputs(self.text(chat), videos, images)
        output = self.model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens)
        ids = output[0, inputs["input_ids"].shape[1] :].tolist()
        return ids, self.processor.tokenizer.decode(ids, skip_special_tokens=True)

    def position_ids(self, inputs):
        """(3, tokens), for a model with M-RoPE."""
        positions, _ = self._model.get_rope_index(**inputs)
        return positions[:, 0].numpy()

    @cached_property
    def _model(self):
        with torch.device("meta"):
            return transformers.AutoModel.from_config(self.config)
