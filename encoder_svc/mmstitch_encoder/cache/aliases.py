"""Callers' own names for images, in both of the encoder's tiers."""

from contextlib import suppress

from cachetools import LRUCache

from mmstitch.cache.keys import AliasKey
from mmstitch.cache.tier import Tier, TierError

_MAX_UNWRITTEN = 50_000


class Aliases:
    """The hash that each alias stands for. No method fails when the shared tier does.

    Unlike an entry, an alias can change. So the tiers can disagree, and the later word must win.
    """

    def __init__(self, memory: Tier, shared: Tier | None) -> None:
        self._memory = memory
        self._shared = shared
        # Those that the shared tier refused. It may still have their earlier images.
        self._unwritten: LRUCache[AliasKey, str] = LRUCache(_MAX_UNWRITTEN)

    async def get(self, key: AliasKey) -> str | None:
        """The shared tier comes before memory: another encoder may have changed the alias."""
        if sha256 := self._unwritten.get(key):
            await self.put(key, sha256)
            return sha256
        if self._shared:
            with suppress(TierError):
                sha256 = await self._shared.get_alias(key)
        if sha256 is None:
            return await self._memory.get_alias(key)
        await self._memory.put_alias(key, sha256)
        return sha256

    async def put(self, key: AliasKey, sha256: str) -> None:
        await self._memory.put_alias(key, sha256)
        if self._shared is None:
            return
        try:
            await self._shared.put_alias(key, sha256)
        except TierError:
            self._unwritten[key] = sha256
        else:
            self._unwritten.pop(key, None)
