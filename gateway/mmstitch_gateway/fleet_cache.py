"""The encoders, as one cache, for one namespace."""

from collections.abc import Sequence

from mmstitch.types.cache_reports import CacheStatus, Eviction, ReplicaStats
from mmstitch.types.layout import Size
from mmstitch.types.prompt import Image
from mmstitch.types.results import Embedding, ImageReport
from mmstitch_gateway.peers.encoder import EncoderPeer, StoredEmbedding
from mmstitch_gateway.peers.replicas import Replicas


class FleetCache:
    def __init__(self, fleet: Replicas[EncoderPeer], namespace: str, itemsize: int) -> None:
        self._fleet = fleet
        self.namespace = namespace
        self.itemsize = itemsize  # of the widest dtype that a replica sends

    async def embed(self, sha256: str, file: bytes | None) -> tuple[Embedding, ImageReport]:
        return await self._fleet.ask_owner(
            sha256, lambda peer: peer.encode(self.namespace, sha256, file)
        )

    async def store(
        self, sha256: str, file: bytes | None, allow_direct: bool
    ) -> tuple[StoredEmbedding | None, ImageReport]:
        return await self._fleet.ask_owner(
            sha256, lambda peer: peer.store(self.namespace, sha256, file, allow_direct)
        )

    async def warm(self, sha256: str, file: bytes | None, allow_eviction: bool) -> ImageReport:
        """Warming can wait for a full owner. Elsewhere, a live request could not join it."""
        image = Image(file) if file else Image(sha256=sha256)
        return await self._fleet.ask_owner(
            sha256, lambda peer: peer.warm(self.namespace, image, allow_eviction), spill=False
        )

    async def lookup(
        self, sha256: str, size: Size | None = None, *, always_ask_redis: bool = False
    ) -> CacheStatus:
        image = Image(sha256=sha256, size=size)
        return await self._fleet.ask_owner(
            sha256, lambda peer: peer.lookup(self.namespace, image, always_ask_redis)
        )

    async def evict(self, hashes: Sequence[str]) -> Eviction:
        """In two rounds: a replica may hold the tiles of an image that only another one knows."""
        namespace = self.namespace
        first, _ = await self._fleet.ask_all(lambda peer: peer.evict(namespace, hashes, ()))
        tiles = {tile for _, tiles in first for tile in tiles}
        second, failures = await self._fleet.ask_all(lambda p: p.evict(namespace, hashes, tiles))
        removed = {sha256 for images, _ in first + second for sha256 in images}
        return Eviction(
            tuple(sha256 for sha256 in dict.fromkeys(hashes) if sha256 in removed),
            {address: str(error) for address, error in sorted(failures.items())},
        )

    async def stats(self) -> list[ReplicaStats]:
        replicas, failures = await self._fleet.ask_all(EncoderPeer.stats)
        replicas += [ReplicaStats(address, error=str(error)) for address, error in failures.items()]
        return sorted(replicas, key=lambda replica: replica.address)
