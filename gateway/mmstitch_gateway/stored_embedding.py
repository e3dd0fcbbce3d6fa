"""An embedding that stays in the cache: encoders report it, and backends pass it to vLLM."""

from dataclasses import dataclass

from mmstitch.cache.direct import DirectSource
from mmstitch.types.results import EmbeddingHeader


@dataclass(frozen=True)
class StoredEmbedding(EmbeddingHeader):
    """A reference to an embedding, by which vLLM's connector reads it from Redis."""

    # For a new entry, which may not be in Redis yet: the encoder that offers it meanwhile.
    direct: DirectSource | None
