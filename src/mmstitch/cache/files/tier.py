"""The store as a cache tier: its blocking calls run on threads, each within a deadline."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from mmstitch.cache.breaker import Breaker
from mmstitch.cache.entry import CorruptEntryError, Entry, EntryHeader
from mmstitch.cache.files import format
from mmstitch.cache.files.locations import MAX_THREADS, Location, open_location
from mmstitch.cache.files.paths import key_of, path_of
from mmstitch.cache.files.threads import DaemonThreads
from mmstitch.cache.keys import AliasKey, Key
from mmstitch.cache.tier import Tier, TierError, Usage, transfer_seconds
from mmstitch.memory.arena import Allocate, allocate_on_heap
from mmstitch.settings import StoreSettings

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_COUNTING_SECONDS = 2  # a listing of a million files would take minutes
_PROBE_PATH = "probe"


@dataclass
class _TimeLimit:
    """How long a call may take. A read raises it once it knows the file's length."""

    seconds: float


class FileTier(Tier):
    """The durable tier. It holds whole images and videos, and drops none until it is pruned."""

    def __init__(
        self,
        location: Location,
        timeout_seconds: float,
        tower_fingerprint: str,
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        self._location = location
        self._name = f"the store at {location.url}"
        self._timeout_seconds = timeout_seconds
        self._tower_fingerprint = tower_fingerprint
        self._on_failure = on_failure
        self._slots = asyncio.Semaphore(MAX_THREADS)
        self._threads = DaemonThreads("store")
        self._breaker = Breaker()
        self._errors = 0
        self._last_cause = ""

    @property
    def errors(self) -> int:
        return self._errors

    async def close(self) -> None:
        await self._breaker.close()
        self._threads.close()

    async def get(self, key: Key, allocate: Allocate = allocate_on_heap) -> Entry | None:
        """The whole entry, checked against its checksum."""
        limit = _TimeLimit(self._timeout_seconds)

        def read() -> Entry | None:
            size = self._location.size(path_of(key))
            if size is None:
                return None
            limit.seconds = transfer_seconds(self._timeout_seconds, size)
            try:
                with self._location.open(path_of(key), whole=True) as (file, file_bytes):
                    return format.read_entry(key, file, file_bytes, allocate)
            except FileNotFoundError:
                return None

        return await self._run(read, limit)

    async def header(self, key: Key, *, renew: bool = False) -> EntryHeader | None:
        """The header, if the file has the length that it states. Its checksum is not checked."""

        def read() -> EntryHeader | None:
            try:
                with self._location.open(path_of(key), whole=False) as (file, file_bytes):
                    return format.read_preamble(key, file, file_bytes).header
            except (FileNotFoundError, CorruptEntryError):
                return None

        return await self._run(read)

    async def put(self, key: Key, entry: Entry) -> None:
        def write() -> None:
            self._location.write(path_of(key), format.pack(entry, self._tower_fingerprint))

        await self._run(write, _TimeLimit(transfer_seconds(self._timeout_seconds, len(entry.data))))

    async def remove(self, key: Key) -> bool:
        def remove() -> bool:
            if self._location.size(path_of(key)) is None:
                return False
            self._location.remove(path_of(key))
            return True

        return await self._run(remove)

    async def get_alias(self, key: AliasKey) -> str | None:
        """An alias changes, and outlives no conversation, so the store keeps none."""
        return None

    async def put_alias(self, key: AliasKey, sha256: str) -> None:
        return

    async def usage(self, key: Key | None = None) -> Usage:
        """Over all namespaces and fingerprints, as far as a short listing gets."""
        return await self._run(self._count, _TimeLimit(_COUNTING_SECONDS + self._timeout_seconds))

    def _count(self) -> Usage:
        deadline = time.monotonic() + _COUNTING_SECONDS
        entries = 0
        used_bytes = 0
        is_partial = False
        for file in self._location.walk():
            if key_of(file.path):
                entries += 1
                used_bytes += file.size
            if time.monotonic() > deadline:
                is_partial = True
                break
        free_bytes = self._location.free_bytes()
        limit_bytes = 0 if free_bytes is None else max(1, used_bytes + free_bytes)
        return Usage(entries, used_bytes, limit_bytes, is_partial=is_partial)

    async def _run(self, work: Callable[[], _T], limit: _TimeLimit | None = None) -> _T:
        """Raises TierError for any failure. A hung or unreachable store is skipped for a while."""
        if cause := self._breaker.cause(self._name):
            raise self._failure(cause)
        limit = limit or _TimeLimit(self._timeout_seconds)
        try:
            return await self._on_thread(work, limit)
        except CorruptEntryError:
            raise
        except TimeoutError:
            cause = f"it did not answer within {limit.seconds:.3g} s (--store-timeout-seconds)"
            self._breaker.trip(self._name, cause, self._probe)
        except Exception as error:  # each file system has errors of its own
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            if self._location.is_unreachable(error):
                self._breaker.trip(self._name, cause, self._probe)
        raise self._failure(cause)

    async def _probe(self) -> None:
        probe = partial(self._location.size, _PROBE_PATH)
        await self._on_thread(probe, _TimeLimit(self._timeout_seconds))

    async def _on_thread(self, work: Callable[[], _T], limit: _TimeLimit) -> _T:
        """A call that times out keeps its slot until it returns."""
        start = time.monotonic()
        async with asyncio.timeout(limit.seconds):
            await self._slots.acquire()
        ended = asyncio.wrap_future(self._threads.submit(work))
        ended.add_done_callback(self._free_slot)
        while not ended.done():
            seconds_left = start + limit.seconds - time.monotonic()
            if seconds_left <= 0:
                raise TimeoutError
            await asyncio.wait([ended], timeout=seconds_left)
        return ended.result()

    def _free_slot(self, ended: "asyncio.Future[_T]") -> None:
        ended.exception()  # nobody may be waiting for it any more
        self._slots.release()

    def _failure(self, cause: str) -> TierError:
        self._errors += 1
        self._on_failure()
        if cause != self._last_cause:
            logger.warning("%s failed: %s", self._name, cause)
            self._last_cause = cause
        return TierError(f"{self._name} failed: {cause}")


def open_store(
    settings: StoreSettings, tower_fingerprint: str, on_failure: Callable[[], None] = lambda: None
) -> FileTier | None:
    """The tier that the settings name, if they name one. A missing folder is created."""
    if not settings.store_url:
        return None
    location = open_location(settings.store_url, settings.store_timeout_seconds)
    try:
        location.prepare()
    except Exception as error:  # requests are still served, and warming says why it fails
        logger.warning("the store at %s is not ready: %s", location.url, error)
    return FileTier(location, settings.store_timeout_seconds, tower_fingerprint, on_failure)
