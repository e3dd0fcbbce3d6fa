"""Embeddings on the wire: a header, then chunks.

Chunks move several times faster than one large message, and stay under the 4 MiB that gRPC
clients accept by default.
"""

from collections.abc import Iterator

from mmstitch.errors import MmstitchError
from mmstitch.types.results import Dtype, Embedding, EmbeddingHeader
from mmstitch.v1 import embedding_pb2
from mmstitch.wire.prompts import size_from_proto, size_to_proto

CHUNK_BYTES = 2**20


def dtype_to_proto(dtype: Dtype) -> embedding_pb2.Dtype.ValueType:
    return embedding_pb2.Dtype.Value(f"DTYPE_{dtype.name}")


def dtype_from_proto(dtype: embedding_pb2.Dtype.ValueType) -> Dtype:
    return Dtype[embedding_pb2.Dtype.Name(dtype).removeprefix("DTYPE_")]


def header_of(embedding: EmbeddingHeader) -> embedding_pb2.EmbeddingHeader:
    return embedding_pb2.EmbeddingHeader(
        sha256=embedding.sha256,
        dtype=dtype_to_proto(embedding.dtype),
        shape=embedding.shape,
        image_size=size_to_proto(embedding.image_size),
        cache_key=embedding.cache_key,
    )


def header_from_proto(header: embedding_pb2.EmbeddingHeader) -> EmbeddingHeader:
    size, (rows, width) = size_from_proto(header.image_size), header.shape
    dtype = dtype_from_proto(header.dtype)
    return EmbeddingHeader(header.sha256, size, dtype, (rows, width), header.cache_key)


def chunks_of(sha256: str, values: bytes | memoryview) -> Iterator[embedding_pb2.EmbeddingChunk]:
    for start in range(0, len(values), CHUNK_BYTES):
        data = bytes(values[start : start + CHUNK_BYTES])
        yield embedding_pb2.EmbeddingChunk(sha256=sha256, offset_bytes=start, data=data)


class Receiver:
    """Puts one embedding back together."""

    def __init__(self, header: embedding_pb2.EmbeddingHeader) -> None:
        self._header = header
        self._chunks: list[bytes] = []
        self._length = 0

    def add(self, chunk: embedding_pb2.EmbeddingChunk) -> None:
        if (chunk.sha256, chunk.offset_bytes) != (self._header.sha256, self._length):
            raise MmstitchError(f"the chunks of {self._header.sha256} arrived out of order")
        self._chunks.append(chunk.data)
        self._length += len(self._chunks[-1])

    def finish(self) -> Embedding:
        header = header_from_proto(self._header)
        if self._length != header.byte_count:
            (rows, width), dtype = header.shape, header.dtype
            raise MmstitchError(
                f"{self._length} bytes arrived for {rows}x{width} {dtype} values of {header.sha256}"
            )
        return header.with_data(b"".join(self._chunks))
