"""Encodes image and video files in this process, and saves their embeddings."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from mmstitch.errors import SetupError
from mmstitch.media.intake import InspectedFile, InspectedImage, prefix_errors, require_hash
from mmstitch.memory.allocator import keep_freed_memory
from mmstitch.models.model import Model
from mmstitch.models.video_variants import VideoVariants
from mmstitch.runtime.video_planner import lay_out_video
from mmstitch.settings import EmbedSettings
from mmstitch.types.layout import Layout
from mmstitch.types.video import VideoLayout
from mmstitch_encoder.pipeline import Pipeline
from mmstitch_encoder.video_pipeline import VideoPipeline


def embed_to_file(
    model: Model, settings: EmbedSettings, files: Sequence[tuple[str, InspectedFile]], out: Path
) -> None:
    """Write the tensors "0", "1", ... for (name, file) pairs. A failure writes nothing."""
    variants = VideoVariants(model.checkpoint, settings.video.video_options)
    layouts: list[Layout | VideoLayout] = []
    for name, upload in files:
        with prefix_errors(name):
            if isinstance(upload, InspectedImage):
                layouts.append(model.family.geometry.layout(upload.header.size))
            else:
                assert upload.info is not None
                layouts.append(lay_out_video(upload.info, variants.of({}), settings.video_limits))
    keep_freed_memory()
    pipeline = Pipeline(model, settings.pipeline)
    videos = VideoPipeline(pipeline)

    metadata = {"fingerprint": pipeline.fingerprint}
    for index, ((_, upload), layout) in enumerate(zip(files, layouts, strict=True)):
        metadata[f"sha256.{index}"] = require_hash(upload)
        if isinstance(layout, VideoLayout):
            metadata[f"frames.{index}"] = ",".join(map(str, layout.plan.frames))
            metadata["video_fingerprint"] = videos.fingerprint(variants.of({}))

    async def embed(index: int) -> torch.Tensor:
        name, upload = files[index]
        layout = layouts[index]
        with prefix_errors(name):
            if isinstance(layout, VideoLayout):
                return await videos.embed(upload.data or b"", layout)
            assert isinstance(upload, InspectedImage)
            return await pipeline.embed(upload, layout)

    async def embed_all() -> list[torch.Tensor]:
        return await asyncio.gather(*map(embed, range(len(files))))

    tensors = {str(index): rows for index, rows in enumerate(asyncio.run(embed_all()))}
    try:
        save_file(tensors, out, metadata)
    except (SafetensorError, OSError) as error:
        raise SetupError(f"cannot write {out}: {error}") from None
