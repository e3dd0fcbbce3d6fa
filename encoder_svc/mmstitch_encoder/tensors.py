"""Between torch's tensors and the bytes that are cached and sent. Nothing here copies."""

import torch

from mmstitch.cache.entry import Entry
from mmstitch.cache.keys import Key
from mmstitch.memory.arena import Allocate
from mmstitch.types.layout import Size
from mmstitch.types.results import Dtype, EmbeddingHeader


def empty_rows(shape: tuple[int, ...], dtype: torch.dtype, allocate: Allocate) -> torch.Tensor:
    """An uninitialised (rows, width) tensor, in a buffer from `allocate`."""
    buffer = allocate(shape[0] * shape[1] * dtype.itemsize)
    return torch.frombuffer(buffer, dtype=dtype).view(shape)


def as_bytes(rows: torch.Tensor) -> memoryview:
    return rows.view(-1).view(torch.uint8).numpy().data


def as_tensor(entry: Entry) -> torch.Tensor:
    embedding = entry.header.embedding
    values = torch.frombuffer(entry.data, dtype=getattr(torch, embedding.dtype))
    return values.view(embedding.shape)


def embedding_header(rows: torch.Tensor, key: Key, image_size: Size) -> EmbeddingHeader:
    return EmbeddingHeader(
        sha256=key.sha256,
        image_size=image_size,
        dtype=Dtype(str(rows.dtype).removeprefix("torch.")),
        shape=(rows.shape[0], rows.shape[1]),
        cache_key=str(key),
    )
