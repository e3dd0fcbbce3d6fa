"""The cache's keys. docs/cache.md is the specification."""

from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import quote, unquote

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Key:
    """A cache key: it names the embedding of one image or tile, for one tenant and one tower."""

    namespace: str  # the tenant
    fingerprint: str  # a digest of the tower's weights, settings and dtype
    sha256: str  # of an image's file, or of a tile's pixels
    is_tile: bool = False

    def __str__(self) -> str:
        name = f"tile:{self.sha256}" if self.is_tile else self.sha256
        return f"{_prefix(self.namespace, self.fingerprint)}:{name}"

    @classmethod
    def parse(cls, text: str) -> "Key":
        """An image's key, from its text. Raises ValueError for any other text."""
        _, _, namespace, fingerprint, sha256 = text.split(":")
        key = cls(unquote(namespace), fingerprint, sha256)
        if str(key) != text:
            raise ValueError(f"not a key of format {FORMAT_VERSION}")
        return key

    def tile(self, fleet_fingerprint: str, sha256: str) -> "Key":
        """The key of one of its tiles. Its rows are the same under any request's image options."""
        return Key(self.namespace, fleet_fingerprint, sha256, is_tile=True)


@dataclass(frozen=True)
class AliasKey:
    """The key of a caller's own name for an image. Its value is the image's hash."""

    namespace: str
    fingerprint: str  # so that two models' callers may use the same names
    name_sha256: str

    def __str__(self) -> str:
        return f"{_prefix(self.namespace, self.fingerprint)}:alias:{self.name_sha256}"


@lru_cache  # a key is spelled a dozen times on its way, and quoting is slow
def _prefix(namespace: str, fingerprint: str) -> str:
    # Quoted, so that no namespace can pose as another part, a pattern or a cluster hash tag.
    return f"mmstitch:v{FORMAT_VERSION}:{quote(namespace, safe='')}:{fingerprint}"
