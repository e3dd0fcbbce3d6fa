"""The body of a generate request, for each of the three ways that embeddings reach vLLM.

Inline, a body can be hundreds of megabytes, so it is written out as it is sent. Building it whole,
as a JSON library would, doubles the memory that the embeddings take, and holds up the event loop.
"""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial

import pybase64

from mmstitch.cache.references import (
    DIRECT_SOURCES_KEY,
    ENCLOSED_ROWS_KEY,
    REFERENCES_KEY,
    Reference,
)
from mmstitch.types.results import Embedding
from mmstitch_gateway.backends.vllm.families import VllmInput
from mmstitch_gateway.backends.vllm.items import (
    MultimodalItem,
    Packed,
    inline_modality,
    pack_inline,
    pack_reference,
)
from mmstitch_gateway.json_object import JsonObject
from mmstitch_gateway.stored_embedding import StoredEmbedding

_CHUNK_BYTES = 3 * 2**17  # a multiple of three, so that the chunks' base64 joins without padding


class GenerateBody:
    """A JSON request body that is encoded chunk by chunk. It can be sent once."""

    def __init__(self, parts: Sequence[bytes | Packed]) -> None:
        """The body is its parts in order. Bytes go as they are, and an item as its base64."""
        self._parts = parts
        self.on_sent: Callable[[], Awaitable[None]] | None = None

    def __len__(self) -> int:
        length = 0
        for part in self._parts:
            if isinstance(part, bytes):
                length += len(part)
            else:
                length += 4 * math.ceil(sum(map(len, part)) / 3)
        return length

    async def __aiter__(self) -> AsyncIterator[bytes]:
        parts = self._parts
        self._parts = ()  # vLLM's answer may take long, and the embeddings are not kept meanwhile
        pending = bytearray()
        for part in parts:
            if isinstance(part, bytes):
                pending += part
                continue
            for chunk in _base64(part):
                pending += chunk
                if len(pending) >= _CHUNK_BYTES:
                    yield bytes(pending)
                    pending.clear()
                    await asyncio.sleep(0)  # a socket that keeps up would let nothing else run
        yield bytes(pending)
        if self.on_sent:
            await self.on_sent()


def _base64(pieces: Packed) -> Iterator[bytes]:
    """The base64 of the pieces joined, in chunks."""
    remainder = b""
    for piece in pieces:
        for start in range(0, len(piece), _CHUNK_BYTES):
            data = remainder + piece[start : start + _CHUNK_BYTES]
            aligned = len(data) - len(data) % 3
            yield pybase64.b64encode(memoryview(data)[:aligned])
            remainder = data[aligned:]
    yield pybase64.b64encode(remainder)


def inline(
    request: JsonObject, items: Sequence[MultimodalItem], input_format: VllmInput
) -> GenerateBody:
    """A body with the embeddings as vLLM's own tensors. It needs no connector."""
    return _with_features(
        request,
        items,
        partial(inline_modality, input_format=input_format),
        partial(pack_inline, input_format=input_format),
    )


def by_reference(request: JsonObject, items: Sequence[MultimodalItem]) -> GenerateBody:
    """A body that tells the connector where to fetch each embedding."""
    parameters = _connector_parameters(items)
    direct_sources = {
        item.embedding.cache_key: item.embedding.direct.model_dump()
        for item in items
        if isinstance(item.embedding, StoredEmbedding) and item.embedding.direct
    }
    if direct_sources:
        parameters[DIRECT_SOURCES_KEY] = direct_sources
    request = request | {"ec_transfer_params": parameters}
    return _with_features(request, items)


def enclosed(request: JsonObject, items: Sequence[MultimodalItem]) -> GenerateBody:
    """A body that hands the embeddings to the connector. It is built whole: call it in a thread."""
    embeddings = {item.embedding.cache_key: item.embedding for item in items}
    parameters = _connector_parameters(items)
    parameters[ENCLOSED_ROWS_KEY] = {
        key: pybase64.b64encode_as_string(embedding.data)
        for key, embedding in embeddings.items()
        if isinstance(embedding, Embedding)
    }
    request = request | {"ec_transfer_params": parameters}
    return _with_features(request, items)


def _connector_parameters(items: Sequence[MultimodalItem]) -> JsonObject:
    references = {
        item.key: Reference.to(item.embedding, item.first_row).model_dump() for item in items
    }
    return {REFERENCES_KEY: references}


def _with_features(
    request: JsonObject,
    items: Sequence[MultimodalItem],
    modality_of: Callable[[MultimodalItem], str] = lambda item: item.modality,
    pack: Callable[[MultimodalItem], Packed] = pack_reference,
) -> GenerateBody:
    """The request, with the items in `features`, which is vLLM's field for multimodal input."""
    request = {name: value for name, value in request.items() if name != "features"}
    if not items:
        return GenerateBody([json.dumps(request).encode()])
    groups: dict[str, list[MultimodalItem]] = {}
    for item in items:
        groups.setdefault(modality_of(item), []).append(item)
    request["features"] = {
        "mm_hashes": {modality: [item.key for item in group] for modality, group in groups.items()},
        "mm_placeholders": {
            modality: [{"offset": item.offset, "length": item.length} for item in group]
            for modality, group in groups.items()
        },
        "kwargs_data": {},  # last, so that the text ends with this object
    }
    tail = b"}}}"
    head = json.dumps(request).encode().removesuffix(tail)
    return GenerateBody([head, *_item_lists(groups, pack), tail])


def _item_lists(
    groups: Mapping[str, Sequence[MultimodalItem]], pack: Callable[[MultimodalItem], Packed]
) -> Iterator[bytes | Packed]:
    """The inside of a JSON object with a list of strings for each modality: `"image":["…"]`."""
    for group_index, (modality, items) in enumerate(groups.items()):
        if group_index:
            yield b","
        yield f'"{modality}":['.encode()
        for index, item in enumerate(items):
            yield b',"' if index else b'"'
            yield pack(item)
            yield b'"'
        yield b"]"
