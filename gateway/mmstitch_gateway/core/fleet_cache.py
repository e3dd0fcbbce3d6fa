"""All the encoder replicas, seen as one embedding cache."""

import hashlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from mmstitch.errors import IncompatibleError, LimitExceededError, OverloadedError, UnavailableError
from mmstitch.models.variants import ImageOptions
from mmstitch.models.video_variants import VideoOptions
from mmstitch.runtime.tasks import gather_or_cancel
from mmstitch.settings import Limits
from mmstitch.types.cache_reports import CacheStatus, Eviction, ReplicaStats
from mmstitch.types.layout import Size
from mmstitch.types.prompt import Image, Video
from mmstitch.types.results import Embedding, ImageReport, WarmResult
from mmstitch.types.video import VideoPlan
from mmstitch_gateway.core.suspects import Suspects
from mmstitch_gateway.peers.encoder import EncoderPeer
from mmstitch_gateway.peers.hdr import refuse_hdr_if_old
from mmstitch_gateway.peers.pools import EncoderPool
from mmstitch_gateway.stored_embedding import StoredEmbedding

_T = TypeVar("_T")


class FleetCache:
    """One namespace of the encoders' cache, under one choice of image and video options.

    Each file goes to the replica that owns its hash. One that comes with a `plan` is a video.
    """

    def __init__(
        self,
        encoders: EncoderPool,
        suspects: Suspects,
        *,
        namespace: str,
        options: ImageOptions,
        video_options: VideoOptions,
        itemsize: int,
    ) -> None:
        """`options` are the image options that differ from the fleet's. `video_options` are all."""
        self._encoders = encoders
        self._suspects = suspects
        self.namespace = namespace
        self._options = options
        self._video_options = video_options
        self.itemsize = itemsize  # of the widest dtype that a replica sends

    async def get_embedding(
        self,
        sha256: str,
        file: bytes | None,
        plan: VideoPlan | None = None,
        *,
        size: Size | None = None,
    ) -> tuple[Embedding, ImageReport]:
        """A file's embedding, from the cache or newly encoded.

        With `file`, an entry that is not of `size` is replaced.
        """
        options = self._video_options if plan else self._options
        return await self._ask_owner(
            sha256,
            file,
            lambda peer: peer.get_embedding(self.namespace, sha256, file, options, plan, size),
        )

    async def get_reference(
        self,
        sha256: str,
        file: bytes | None,
        plan: VideoPlan | None,
        allow_direct: bool,
        *,
        size: Size | None = None,
    ) -> tuple[StoredEmbedding | None, ImageReport]:
        """A reference to a file's entry, cached or new. None if Redis refused the entry."""
        options = self._video_options if plan else self._options
        return await self._ask_owner(
            sha256,
            file,
            lambda peer: peer.get_reference(
                self.namespace, sha256, file, allow_direct, options, plan, size
            ),
        )

    async def warm(
        self, sha256: str, file: bytes | None, allow_eviction: bool, *, size: Size | None = None
    ) -> ImageReport:
        """Put an image into Redis ahead of any request for it.

        An encoder that does not read `file` at `size` refuses it.
        """
        image = Image(file, size=size) if file else Image(sha256=sha256)
        # Warming can wait for a busy owner. On another replica, a live request for the same image
        # would not find the encode in progress, and would repeat it.
        return await self._ask_owner(
            sha256, file, lambda peer: peer.warm(self.namespace, image, allow_eviction), spill=False
        )

    async def warm_batch(
        self, images: Sequence[Image], allow_eviction: bool, limits: Limits
    ) -> list[WarmResult | None]:
        """`warm` for images that have their hashes, in one call to each owner.

        There is no failover. An image that its owner could not take this way gets None.
        """
        results: list[WarmResult | None] = [None] * len(images)
        by_owner: defaultdict[EncoderPeer, dict[int, Image]] = defaultdict(dict)
        for index, image in enumerate(images):
            sha256 = str(image.sha256)
            owner = self._encoders.owner_for_warming(sha256)
            if owner and not self._suspects.is_suspect(self.namespace, sha256):
                by_owner[owner][index] = image

        async def ask(owner: EncoderPeer, batch: dict[int, Image]) -> None:
            uploaded = [str(image.sha256) for image in batch.values() if image.data]
            try:
                with (
                    self._encoders.members.using(owner),
                    self._suspects.watching_batch(self.namespace, uploaded, owner),
                ):
                    answers = await owner.warm_batch(
                        self.namespace, batch.values(), allow_eviction, limits
                    )
            except OverloadedError as error:
                answers = [error] * len(batch)
            except (UnavailableError, IncompatibleError, LimitExceededError):
                return
            for index, answer in zip(batch, answers, strict=True):
                results[index] = answer

        await gather_or_cancel(ask(owner, batch) for owner, batch in by_owner.items())
        return results

    async def warm_video(
        self, sha256: str, file: bytes | None, plan: VideoPlan | None, allow_eviction: bool
    ) -> ImageReport:
        """`warm` for a video. One that is named by its hash has no plan."""
        video = Video(file, sha256)
        return await self._ask_owner(
            sha256,
            file,
            lambda peer: peer.warm_video(
                self.namespace, video, plan, self._video_options, allow_eviction
            ),
            spill=False,
        )

    async def lookup(
        self, sha256: str, size: Size | None = None, *, always_ask_redis: bool = False
    ) -> CacheStatus:
        """What the cache knows of an image. Nothing is encoded."""
        image = Image(sha256=sha256, size=size)
        return await self._encoders.ask_by_hash(
            sha256, lambda peer: peer.lookup(self.namespace, image, always_ask_redis, self._options)
        )

    async def lookup_video(
        self, sha256: str, plan: VideoPlan | None = None, *, always_ask_redis: bool = False
    ) -> CacheStatus:
        """What the cache knows of a video, under these video options."""
        return await self._encoders.ask_by_hash(
            sha256,
            lambda peer: peer.lookup_video(
                self.namespace, sha256, plan, self._video_options, always_ask_redis
            ),
        )

    async def set_alias(self, name: str, sha256: str) -> None:
        """Record a caller's name for an image. Every gateway sends a name to the same encoder."""
        digest = _digest(name)
        await self._encoders.ask_owner(
            digest, lambda peer: peer.set_alias(self.namespace, digest, sha256)
        )

    async def get_alias(self, name: str) -> str | None:
        """The hash of the image that last came with a name."""
        digest = _digest(name)
        return await self._encoders.ask_owner(
            digest, lambda peer: peer.get_alias(self.namespace, digest)
        )

    async def evict(self, hashes: Sequence[str]) -> Eviction:
        """Remove images, videos and their tiles from every replica.

        It takes two rounds: a replica may hold the tiles of an image that only another one knows.
        """
        first_round, _ = await self._encoders.ask_all(
            lambda peer: peer.evict(self.namespace, hashes, (), self._video_options)
        )
        tiles: set[str] = set()
        for evicted in first_round:
            tiles.update(evicted.tiles)
        second_round, failures = await self._encoders.ask_all(
            lambda peer: peer.evict(self.namespace, hashes, tiles, self._video_options)
        )
        removed: set[str] = set()
        for evicted in first_round + second_round:
            removed.update(evicted.images)
        return Eviction(
            removed=tuple(sha256 for sha256 in dict.fromkeys(hashes) if sha256 in removed),
            failures={address: str(error) for address, error in sorted(failures.items())},
        )

    async def stats(self) -> list[ReplicaStats]:
        """Each replica's statistics, or its error, in the order of their addresses."""
        replicas, failures = await self._encoders.ask_all(EncoderPeer.stats)
        replicas += [ReplicaStats(address, error=str(error)) for address, error in failures.items()]
        return sorted(replicas, key=lambda replica: replica.address)

    async def _ask_owner(
        self,
        sha256: str,
        file: bytes | None,
        call: Callable[[EncoderPeer], Awaitable[_T]],
        spill: bool = True,
    ) -> _T:
        """Make a call that may hand an encoder the file, and note the deaths that follow it."""

        async def watched_call(peer: EncoderPeer) -> _T:
            await refuse_hdr_if_old(peer, file or b"")
            async with self._suspects.watching(self.namespace, sha256, peer):
                return await call(peer)

        if not spill:
            return await self._encoders.ask_to_warm(sha256, watched_call if file else call)
        if file:
            return await self._encoders.ask_with_file(sha256, watched_call)
        return await self._encoders.ask_by_hash(sha256, call)


def _digest(name: str) -> str:
    """A caller's text, of any length, in a form that is safe in a key and a log line."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
