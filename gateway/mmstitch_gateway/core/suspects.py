"""Finds the files that end encoders, as one that makes a GPU fault would.

Every file that an encoder has when it dies is a suspect. Suspects then go to an encoder one at a
time, so that a second death points to one of them, and not to the bystanders of other tenants.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from weakref import WeakKeyDictionary

from cachetools import TTLCache

from mmstitch.errors import InvalidImageError
from mmstitch.media.quarantine import QUARANTINE_SECONDS, Quarantine
from mmstitch_gateway.replicas.pool import MAX_DEATHS
from mmstitch_gateway.replicas.replica import Replica, ReplicaDiedError

_MAX_SUSPECTS = 10_000


class Suspects:
    """The encoders' deaths that each file was present at, over all of its namespace's requests."""

    def __init__(self, quarantine: Quarantine) -> None:
        self._quarantine = quarantine
        self._deaths: TTLCache[tuple[str, str], set[tuple[str, int]]]
        self._deaths = TTLCache(_MAX_SUSPECTS, QUARANTINE_SECONDS)
        self._turns: WeakKeyDictionary[Replica, asyncio.Lock] = WeakKeyDictionary()

    def is_suspect(self, namespace: str, sha256: str) -> bool:
        return (namespace, sha256) in self._deaths

    @contextmanager
    def watching_batch(
        self, namespace: str, hashes: Iterable[str], encoder: Replica
    ) -> Iterator[None]:
        """Call `encoder` about several files within the block. None may be a suspect so far."""
        death = (encoder.name, encoder.recoveries)
        try:
            yield
        except ReplicaDiedError:
            for sha256 in hashes:
                self._deaths.setdefault((namespace, sha256), {death})
            raise

    @asynccontextmanager
    async def watching(self, namespace: str, sha256: str, encoder: Replica) -> AsyncIterator[None]:
        """Call `encoder` about a file within the block. Its second death quarantines the file."""
        is_suspect = self.is_suspect(namespace, sha256)
        turn = self._turns.setdefault(encoder, asyncio.Lock()) if is_suspect else nullcontext()
        try:
            async with turn:
                self._quarantine.check(namespace, sha256)
                death = (encoder.name, encoder.recoveries)
                yield
        except ReplicaDiedError:
            deaths = self._deaths.setdefault((namespace, sha256), set())
            deaths.add(death)
            if len(deaths) < MAX_DEATHS:
                raise
            cause = InvalidImageError("two encoders died while they worked on it")
            raise self._quarantine.add(namespace, sha256, cause) from None
        self._deaths.pop((namespace, sha256), None)
