"""The body of a generate request, written out as it is sent.

Inline, it can be hundreds of megabytes. Building that whole would double the memory that the
embeddings take, and hold up the event loop.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from functools import partial

import pybase64

from mmstitch.cache.references import DIRECT, ENCLOSED, PARAMETER, Reference
from mmstitch.types.results import Embedding
from mmstitch_gateway.backends.base import Body
from mmstitch_gateway.backends.vllm.families import VllmInput
from mmstitch_gateway.backends.vllm.items import (
    Item,
    Packed,
    inline_modality,
    pack_inline,
    pack_reference,
)
from mmstitch_gateway.peers.encoder import StoredEmbedding

_CHUNK_BYTES = 3 * 2**17  # a multiple of three, so that the chunks' base64 joins without padding


class GenerateBody:
    def __init__(self, head: bytes, items: Sequence[Packed] = (), tail: bytes = b"") -> None:
        """Between `head` and `tail` go the items, as JSON strings of base64."""
        self._head, self._items, self._tail = head, items, tail
        self.on_sent: Callable[[], Awaitable[None]] | None = None

    def __len__(self) -> int:
        encoded = sum(-(-sum(map(len, item)) // 3) * 4 + len('"",') for item in self._items)
        return len(self._head) + encoded - bool(self._items) + len(self._tail)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """It can be sent once: vLLM's answer may take long, and the rows are not kept meanwhile."""
        items, self._items = self._items, ()
        pending = bytearray(self._head)
        for index, item in enumerate(items):
            pending += b',"' if index else b'"'
            for chunk in _base64(item):
                pending += chunk
                if len(pending) >= _CHUNK_BYTES:
                    yield bytes(pending)
                    pending.clear()
                    await asyncio.sleep(0)  # a socket that keeps up would let nothing else run
            pending += b'"'
        yield bytes(pending + self._tail)
        if self.on_sent:
            await self.on_sent()


def _base64(pieces: Packed) -> Iterator[bytes]:
    rest = b""
    for piece in pieces:
        for start in range(0, len(piece), _CHUNK_BYTES):
            data = rest + piece[start : start + _CHUNK_BYTES]
            whole = len(data) - len(data) % 3
            yield pybase64.b64encode(memoryview(data)[:whole])
            rest = data[whole:]
    yield pybase64.b64encode(rest)


def inline(request: Body, items: Sequence[Item], form: VllmInput) -> GenerateBody:
    return _with_features(request, items, inline_modality(form), partial(pack_inline, form=form))


def by_reference(request: Body, items: Sequence[Item]) -> GenerateBody:
    sources = {
        item.embedding.cache_key: item.embedding.direct.model_dump()
        for item in items
        if isinstance(item.embedding, StoredEmbedding) and item.embedding.direct
    }
    request = request | _references(items, {DIRECT: sources} if sources else None)
    return _with_features(request, items, "image", pack_reference)


def enclosed(request: Body, items: Sequence[Item]) -> GenerateBody:
    """For the connector, with the entries in the request. It is built whole: use a thread."""
    entries = {i.embedding.cache_key: i.embedding for i in items}
    values = {
        key: pybase64.b64encode_as_string(entry.data)
        for key, entry in entries.items()
        if isinstance(entry, Embedding)
    }
    request = request | _references(items, {ENCLOSED: values})
    return _with_features(request, items, "image", pack_reference)


def _references(items: Sequence[Item], more: Body | None = None) -> Body:
    references = {i.key: Reference.to(i.embedding, i.first_row).model_dump() for i in items}
    return {"ec_transfer_params": {PARAMETER: references, **(more or {})}}


def _with_features(
    request: Body, items: Sequence[Item], modality: str, pack: Callable[[Item], Packed]
) -> GenerateBody:
    request = {name: value for name, value in request.items() if name != "features"}
    if not items:
        return GenerateBody(json.dumps(request).encode())
    request["features"] = {
        "mm_hashes": {modality: [item.key for item in items]},
        "mm_placeholders": {modality: [{"offset": i.offset, "length": i.length} for i in items]},
        "kwargs_data": {modality: []},  # last, so that the text ends with this list
    }
    tail = b"]}}}"
    head = json.dumps(request).encode().removesuffix(tail)
    return GenerateBody(head, list(map(pack, items)), tail)
