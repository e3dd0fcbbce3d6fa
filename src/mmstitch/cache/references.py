"""The protocol between the gateway and the connector inside vLLM, in `ec_transfer_params`.

An item is one of vLLM's multimodal inputs: a range of the prompt that takes embedding rows.
Several items may refer to one entry, as an image's tiles or a video's frames do.

A request has {"mmstitch": {an item's key: a Reference}}. When that is empty, it is a handshake, and
the connector answers {"mmstitch": {"protocols": [...]}}. So the gateway learns that a server has
the connector, before it sends a request that would crash a server without one.

A request may also have {"mmstitch_enclosed": {an entry's key: its values in base64}}, in place of
Redis.

From protocol 2 on, it may have {"mmstitch_direct": {an entry's key: a DirectSource}}, for entries
that their encoder is still writing to Redis.
"""

from typing import Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from mmstitch.types.results import Dtype, EmbeddingHeader

# Keys in `ec_transfer_params`.
REFERENCES_KEY = "mmstitch"
ENCLOSED_ROWS_KEY = "mmstitch_enclosed"
DIRECT_SOURCES_KEY = "mmstitch_direct"

# The versions that a connector may list under "protocols".
PROTOCOL = 1
DIRECT_PROTOCOL = 2


class Reference(BaseModel, frozen=True):
    """A pointer to an item's rows, in a cache entry that must have this dtype and shape."""

    key: str  # of the entry
    dtype: Dtype
    shape: tuple[PositiveInt, PositiveInt]  # the whole entry's (rows, width)
    first_row: NonNegativeInt  # where the item's rows start in the entry

    @classmethod
    def to(cls, embedding: EmbeddingHeader, first_row: int) -> Self:
        embedding.dtype.require_known()
        return cls(
            key=embedding.cache_key,
            dtype=embedding.dtype,
            shape=embedding.shape,
            first_row=first_row,
        )

    @property
    def row_bytes(self) -> int:
        return self.shape[1] * self.dtype.itemsize

    @property
    def entry_bytes(self) -> int:
        return self.shape[0] * self.row_bytes
