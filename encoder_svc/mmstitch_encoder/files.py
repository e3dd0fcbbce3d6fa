"""Encodes image files in this process, and saves their embeddings."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from mmstitch.errors import SetupError
from mmstitch.media.intake import InspectedImage, prefix_errors, require_hash
from mmstitch.memory.allocator import keep_freed_memory
from mmstitch.models.model import Model
from mmstitch.settings import PipelineSettings
from mmstitch_encoder.pipeline import Pipeline


def embed_to_file(
    model: Model,
    settings: PipelineSettings,
    images: Sequence[tuple[str, InspectedImage]],
    out: Path,
) -> None:
    """Write the tensors "0", "1", ... for (name, image) pairs. A failure writes nothing."""
    layouts = []
    for name, upload in images:
        with prefix_errors(name):
            layouts.append(model.family.geometry.layout(upload.header.size))
    keep_freed_memory()
    pipeline = Pipeline(model, settings)

    async def embed(index: int) -> torch.Tensor:
        name, upload = images[index]
        with prefix_errors(name):
            return await pipeline.embed(upload, layouts[index])

    async def embed_all() -> list[torch.Tensor]:
        return await asyncio.gather(*map(embed, range(len(images))))

    tensors = {str(index): rows for index, rows in enumerate(asyncio.run(embed_all()))}
    metadata = {f"sha256.{index}": require_hash(upload) for index, (_, upload) in enumerate(images)}
    try:
        save_file(tensors, out, metadata | {"fingerprint": pipeline.fingerprint})
    except (SafetensorError, OSError) as error:
        raise SetupError(f"cannot write {out}: {error}") from None
