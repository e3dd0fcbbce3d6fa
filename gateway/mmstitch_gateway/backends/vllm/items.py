"""A prompt's images as vLLM's multimodal items."""

import hashlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack

from mmstitch.types.results import Embedding, EmbeddingHeader, Placement, TokenizedPrompt
from mmstitch_gateway.backends.vllm.families import VllmInput

Packed = Sequence[bytes | memoryview]  # one msgpack value, in pieces that are not copied together

_RAW_BYTES = 3  # vLLM's msgpack extension type for a tensor's values
_EXT_32 = 0xC9
_BATCHED = ["batched", {}]


@dataclass(frozen=True)
class Item:
    """Unbroken prompt positions that take consecutive rows of one image's embedding."""

    embedding: EmbeddingHeader
    offset: int
    length: int
    first_row: int
    vectors: Mapping[str, Sequence[int]]

    @property
    def key(self) -> str:
        """vLLM trusts it: both of its caches take items with one key to have the same values."""
        text = f"{self.embedding.cache_key} {self.first_row} {self.length}"
        return hashlib.sha256(text.encode()).hexdigest()


def items_of(
    prompt: TokenizedPrompt, embeddings: Sequence[EmbeddingHeader], form: VllmInput
) -> list[Item]:
    """In the prompt's order."""
    items = [
        Item(embedding, *stretch, form.vectors(image.grids))
        for image, embedding in zip(prompt.images, embeddings, strict=True)
        for placement in image.placements
        for stretch in _stretches(placement)
    ]
    return sorted(items, key=lambda item: item.offset)


def _stretches(placement: Placement) -> Iterator[tuple[int, int, int]]:
    """Its runs, joined where no vocabulary token stands between them."""
    first, length = placement.runs[0], 0
    for run in placement.runs:
        if run.offset != first.offset + length:
            yield first.offset, length, first.first_row
            first, length = run, 0
        length += run.length
    yield first.offset, length, first.first_row


def inline_modality(form: VllmInput) -> str:
    return "image" if form.as_image_embeds else "prompt_embeds"


def pack_inline(item: Item, form: VllmInput) -> Packed:
    embedding = item.embedding
    assert isinstance(embedding, Embedding)
    width = embedding.shape[1]
    row_bytes = width * embedding.dtype.itemsize
    rows = memoryview(embedding.data)[item.first_row * row_bytes :][: item.length * row_bytes]
    name, field = "image_embeds", _BATCHED
    if not form.as_image_embeds:
        name, field = "embedding", ["shared", {"batch_size": 1}]
    elif item.vectors:  # the model cuts a batch's rows apart by them
        field = ["flat", {"slices": [[[0, item.length, None]]], "dim": 0}]
    # The tensor's bytes end the value, so it is packed with none, and given the real ones after.
    empty = msgpack.ExtType(_RAW_BYTES, b"")
    tensor = {"field": field, "data": [embedding.dtype.value, [item.length, width], empty]}
    head = msgpack.packb(_vectors(item.vectors) | {name: tensor}).removesuffix(msgpack.packb(empty))
    return [head + struct.pack(">BIb", _EXT_32, len(rows), _RAW_BYTES), rows]


def pack_reference(item: Item) -> Packed:
    """The connector brings the rows. vLLM still wants an item that is not empty."""
    return [msgpack.packb(_vectors(item.vectors or {"rows": [item.length]}))]


def _vectors(vectors: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    def tensor(values: Sequence[int]) -> list[Any]:
        data = struct.pack(f"<{len(values)}q", *values)
        return ["int64", [len(values)], msgpack.ExtType(_RAW_BYTES, data)]

    field = ["batched", {"keep_on_cpu": True}]
    return {name: {"field": field, "data": tensor(values)} for name, values in vectors.items()}
