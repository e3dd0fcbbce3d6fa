"""A prompt's images and videos as vLLM's multimodal items, and those in vLLM's msgpack format."""

import hashlib
import json
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgpack

from mmstitch.models.checkpoint import Checkpoint
from mmstitch.types.results import Embedding, EmbeddingHeader, Placement, Run, TokenizedPrompt
from mmstitch_gateway.backends.vllm.families import GridKwargs, VllmInput

Modality = Literal["image", "video"]
Packed = list[bytes | memoryview]  # one msgpack value, in pieces that are not copied together

_RAW_BYTES = 3  # vLLM's msgpack extension type for a tensor's values
_EXT_32 = 0xC9  # msgpack's marker for an extension value with a 32-bit length


@dataclass(frozen=True)
class MultimodalItem:
    """A range of prompt positions that takes consecutive rows of one embedding."""

    embedding: EmbeddingHeader
    offset: int  # in the prompt
    length: int
    first_row: int  # in the embedding
    grid_kwargs: GridKwargs
    modality: Modality = "image"  # a video's frame or pair that goes alone is an image

    @property
    def key(self) -> str:
        """What vLLM caches it under. If two items shared a key, one would get the other's rows.

        The entry's key covers a video's sampling and size. vLLM's prefix cache goes by this key
        too, so it must also cover time positions that the prompt's tokens do not show.
        """
        text = f"{self.embedding.cache_key} {self.first_row} {self.length}"
        if self.modality == "video":
            text += f" {json.dumps(self.grid_kwargs)}"
        return hashlib.sha256(text.encode()).hexdigest()


def items_of(
    prompt: TokenizedPrompt,
    embeddings: Sequence[EmbeddingHeader],
    input_format: VllmInput,
    checkpoint: Checkpoint,
) -> list[MultimodalItem]:
    """The items of a prompt, in its order. `embeddings` follows `prompt.media`."""
    items: list[MultimodalItem] = []
    for placed, embedding in zip(prompt.media, embeddings, strict=True):
        for placement in placed.placements:
            modality: Modality
            if placed.plan and input_format.video_kwargs:
                modality = "video"
                grid_kwargs = input_format.video_kwargs(placed, checkpoint)
            else:
                modality = "image"
                grid_kwargs = input_format.grid_kwargs(placed.grids)
            for first, length in _unbroken_runs(placement):
                item = MultimodalItem(
                    embedding=embedding,
                    offset=first.offset,
                    length=length,
                    first_row=first.first_row,
                    grid_kwargs=grid_kwargs,
                    modality=modality,
                )
                items.append(item)
    return sorted(items, key=lambda item: item.offset)


def _unbroken_runs(placement: Placement) -> Iterator[tuple[Run, int]]:
    """Each group of runs that have no text token between them: its first run, and its length."""
    first = placement.runs[0]
    length = 0
    for run in placement.runs:
        if run.offset != first.offset + length:
            yield first, length
            first = run
            length = 0
        length += run.length
    yield first, length


def inline_modality(item: MultimodalItem, input_format: VllmInput) -> str:
    return item.modality if input_format.as_image_embeds else "prompt_embeds"


def pack_inline(item: MultimodalItem, input_format: VllmInput) -> Packed:
    """An item with its rows, as a tensor of (length, width). The rows are not copied."""
    embedding = item.embedding
    assert isinstance(embedding, Embedding)
    width = embedding.shape[1]
    row_bytes = width * embedding.dtype.itemsize
    start = item.first_row * row_bytes
    rows = memoryview(embedding.data)[start : start + item.length * row_bytes]

    # msgpack would copy the rows. They end the value, so it is packed with none, and then the
    # empty extension at its end is swapped for the header of the real one.
    no_rows = msgpack.ExtType(_RAW_BYTES, b"")
    name = f"{item.modality}_embeds" if input_format.as_image_embeds else "embedding"
    tensor = {
        "field": _batching(item, input_format),
        "data": [embedding.dtype.value, [item.length, width], no_rows],
    }
    packed = msgpack.packb(_grid_tensors(item.grid_kwargs) | {name: tensor})
    head = packed.removesuffix(msgpack.packb(no_rows))
    rows_header = struct.pack(">BIb", _EXT_32, len(rows), _RAW_BYTES)
    return [head + rows_header, rows]


def _batching(item: MultimodalItem, input_format: VllmInput) -> list[Any]:
    """How vLLM is to join this item's rows with those of others in a batch."""
    if not input_format.as_image_embeds:
        return ["shared", {"batch_size": 1}]
    if item.grid_kwargs:  # concatenated: the model splits them again by the grids
        return ["flat", {"slices": [[[0, item.length, None]]], "dim": 0}]
    return ["batched", {}]


def pack_reference(item: MultimodalItem) -> Packed:
    """An item without its rows, which the connector brings. vLLM refuses an empty item."""
    grid_kwargs = item.grid_kwargs or {"rows": [item.length]}
    return [msgpack.packb(_grid_tensors(grid_kwargs))]


def _grid_tensors(grid_kwargs: GridKwargs) -> dict[str, Any]:
    tensors = {}
    for name, values in grid_kwargs.items():
        if isinstance(values, Sequence):
            dtype, shape = "int64", [len(values)]
            data = struct.pack(f"<{len(values)}q", *values)
        else:
            dtype, shape = "float64", []
            data = struct.pack("<d", values)
        tensors[name] = {
            "field": ["batched", {"keep_on_cpu": True}],
            "data": [dtype, shape, msgpack.ExtType(_RAW_BYTES, data)],
        }
    return tensors
