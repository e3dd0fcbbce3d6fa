"""A tower with random weights, as ours and as transformers', on the best device there is.

It needs no files, network or services, and so runs on a bare GPU machine.
"""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import torch
import transformers
from PIL import Image

from mmstitch import Image as ImageFile
from mmstitch.media.image.pixels import from_pillow
from mmstitch.media.intake import inspect
from mmstitch.models.model import Model
from mmstitch.settings import EmbedSettings
from mmstitch_encoder.picture import Picture
from mmstitch_encoder.pipeline import Pipeline
from tests.support.real_sizes import RandomTensors, has_class, vision_shapes, write_configs

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FLOAT32_PARITY = 1e-4
_LOOP = asyncio.Runner(loop_factory=asyncio.new_event_loop)  # a pipeline stays on one loop
# Or the reference's float32 convolutions would have ten bits of mantissa.
torch.backends.cudnn.allow_tf32 = False


def error(actual, expected):
    """Relative, over all the images' rows."""
    assert [rows.shape for rows in actual] == [rows.shape for rows in expected]
    actual, expected = (torch.cat([r.cpu().double() for r in side]) for side in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def _decoded(data):
    picture = Image.open(io.BytesIO(data))
    picture.load()
    return picture


class Ours:
    def __init__(self, folder, tensors, dtype, **settings):
        self._settings = EmbedSettings.load(model=str(folder), dtype=dtype, **settings)
        self.pipeline = Pipeline(
            Model.open(self._settings.checkpoint), self._settings.pipeline, tensors
        )

    def __call__(self, files, return_exceptions=False):
        """From the files' bytes to their rows on the host, all at once."""

        async def one(data):
            upload = await asyncio.to_thread(inspect, ImageFile(data), self._settings.limits)
            layout = self.pipeline.model.family.geometry.layout(upload.header.size)
            return await self.pipeline.embed(upload, layout)

        async def every():
            return await asyncio.gather(*map(one, files), return_exceptions=return_exceptions)

        return _LOOP.run(every())

    @torch.inference_mode()
    def in_one_batch(self, files):
        """Past the batcher, which may run them apart, and would halve a batch that fails."""
        tower, geometry = self.pipeline.tower, self.pipeline.model.family.geometry
        pictures = [Picture(from_pillow(_decoded(data)), self.pipeline.resize) for data in files]
        layouts = [geometry.layout(picture.size) for picture in pictures]
        pieces = list(map(tower.split, pictures, layouts))
        rows = iter(tower.encode([piece for own in pieces for piece in own]))
        return [tower.assemble(x, list(islice(rows, x.pieces))) for x in layouts]


class Theirs:
    def __init__(self, folder, tensors, dtype):
        self._dtype = getattr(torch, dtype)
        config = transformers.AutoConfig.from_pretrained(folder)
        text = config.get_text_config()
        text.vocab_size, text.intermediate_size, text.pad_token_id = 8, 8, None  # it never runs
        with torch.device(DEVICE):
            kind = transformers.AutoModelForImageTextToText
            self._model = kind.from_config(config, dtype=self._dtype).eval()
        self._model.load_state_dict({n: tensors.read(n) for n in tensors.names}, strict=False)
        self._exact = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        # With torchvision, this one resizes on the device, and its pixels differ slightly.
        self._fastest = transformers.AutoImageProcessor.from_pretrained(folder)

    def __call__(self, files):
        """Each image's rows, from Pillow's pixels."""
        return [self._encode(self._exact, [_decoded(data)]) for data in files]

    def fastest(self, files, batch):
        """Like ours, it decodes ahead on a pool of threads."""
        on_device = {} if type(self._fastest) is type(self._exact) else {"device": DEVICE}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            pictures = pool.map(_decoded, files)
            while some := list(islice(pictures, batch)):
                self._encode(self._fastest, some, **on_device)

    @torch.inference_mode()
    def _encode(self, processor, pictures, **options):
        inputs = processor(pictures, return_tensors="pt", **options).to(DEVICE, self._dtype)
        for count in ("num_crops", "num_patches", "num_soft_tokens_per_image"):
            inputs.pop(count, None)  # they are for the prompt
        output = self._model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.cat([torch.cat([p.view(-1, p.shape[-1]) for p in x]) for x in levels], 1).cpu()


class RandomTower:
    """At the released size on a GPU. On a CPU, tiny."""

    def __init__(self, preset, folder):
        # A tiny MLP is unaligned, as Qwen2.5-VL's real one is, so that it is padded.
        self._folder = write_configs(preset, folder, tiny=DEVICE == "cpu", intermediate_size=60)
        self._tensors = RandomTensors(vision_shapes(folder))
        self.has_reference = has_class(folder)

    def ours(self, dtype, **settings):
        return Ours(self._folder, self._tensors, dtype, **settings)

    def theirs(self, dtype):
        return Theirs(self._folder, self._tensors, dtype)
