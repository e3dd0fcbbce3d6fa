"""Embeddings on the wire: a header, then chunks.

Chunks move several times faster than one large message, and stay under the 4 MiB that gRPC
clients accept by default.
"""

from collections.abc import Iterator

from mmstitch.errors import MmstitchError
from mmstitch.types.results import Dtype, Embedding, EmbeddingHeader
from mmstitch.v1 import embedding_pb2
from mmstitch.wire.enums import DTYPES
from mmstitch.wire.prompts import size_from_proto, size_to_proto

CHUNK_BYTES = 2**20


def dtype_to_proto(dtype: Dtype) -> embedding_pb2.Dtype.ValueType:
    return embedding_pb2.Dtype.ValueType(DTYPES.to_proto(dtype))


def dtype_from_proto(number: embedding_pb2.Dtype.ValueType) -> Dtype:
    """The dtype in an encoder's GetInfo reply. Raises IncompatibleError if it is unknown.

    A gateway could read none of that encoder's embeddings, so it must not use the encoder.
    """
    dtype = DTYPES.from_proto(number)
    dtype.require_known()
    return dtype


def header_of(embedding: EmbeddingHeader) -> embedding_pb2.EmbeddingHeader:
    return embedding_pb2.EmbeddingHeader(
        sha256=embedding.sha256,
        dtype=dtype_to_proto(embedding.dtype),
        shape=embedding.shape,
        image_size=size_to_proto(embedding.image_size),
        cache_key=embedding.cache_key,
    )


def header_from_proto(header: embedding_pb2.EmbeddingHeader) -> EmbeddingHeader:
    rows, width = header.shape
    return EmbeddingHeader(
        sha256=header.sha256,
        image_size=size_from_proto(header.image_size),
        dtype=DTYPES.from_proto(header.dtype),
        shape=(rows, width),
        cache_key=header.cache_key,
    )


def chunks_of(sha256: str, values: bytes | memoryview) -> Iterator[embedding_pb2.EmbeddingChunk]:
    for start in range(0, len(values), CHUNK_BYTES):
        data = bytes(values[start : start + CHUNK_BYTES])
        yield embedding_pb2.EmbeddingChunk(sha256=sha256, offset_bytes=start, data=data)


class EmbeddingAssembler:
    """Converts a header and its chunks, as they arrive, back into one embedding."""

    def __init__(self, header: embedding_pb2.EmbeddingHeader) -> None:
        self._header = header
        self._chunks: list[bytes] = []
        self._length = 0

    def add(self, chunk: embedding_pb2.EmbeddingChunk) -> None:
        if chunk.sha256 != self._header.sha256 or chunk.offset_bytes != self._length:
            raise MmstitchError(f"the chunks of {self._header.sha256} arrived out of order")
        data = chunk.data  # each access makes a copy
        self._chunks.append(data)
        self._length += len(data)

    def finish(self) -> Embedding:
        header = header_from_proto(self._header)
        # An unknown dtype has no known length. Its bytes are kept, and reading them raises.
        if header.dtype is not Dtype.UNKNOWN and self._length != header.byte_count:
            rows, width = header.shape
            raise MmstitchError(
                f"{self._length} bytes arrived for {rows}x{width} {header.dtype} values "
                f"of {header.sha256}"
            )
        return header.with_data(b"".join(self._chunks))
