"""Takes one item from its source to Redis."""

import hashlib
import random
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from mmstitch import CacheResult, Client, Image, errors
from mmstitch.media.image.header import read_header
from mmstitch_cli.warm.items import Content, Item, Line, NotAnImageError, Status, failing
from mmstitch_cli.warm.ledger import Ledger

_T = TypeVar("_T")

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 5.0
# These would fail every image that is left, so they stop the run.
_FATAL = (
    errors.CacheFullError,
    errors.IncompatibleError,
    errors.PermissionDeniedError,
    errors.SetupError,
    errors.UnauthenticatedError,
    errors.UnavailableError,
    errors.UnsupportedError,
)


@dataclass(frozen=True)
class Outcome:
    line: Line
    needed_bytes: int = 0  # of Redis memory, in a dry run


@dataclass(frozen=True)
class Warmer:
    client: Client
    ledger: Ledger
    dry_run: bool
    allow_eviction: bool
    patience_seconds: float  # with a service that cannot be reached
    stopping: threading.Event

    def process(self, item: Item) -> Outcome:
        """A failure of this item is its outcome. One that ends the run is raised."""
        sha256, stamp = None, item.stamp

        def outcome(
            status: Status, error: Exception | None = None, needed_bytes: int = 0
        ) -> Outcome:
            line = Line(
                version=1,
                source=item.name,
                sha256=sha256,
                status=status,
                cause=error and _cause(error),
                reason=error.reason if isinstance(error, errors.MmstitchError) else None,
                stamp=stamp,
                archive=item.archive,
                archive_members=item.archive_members,
            )
            return Outcome(line, needed_bytes)

        try:
            before = self.ledger.previous(item.name)
            content = item.fetch(before.stamp if before and before.sha256 else None)
            if content.data is None and before and before.sha256:
                sha256, stamp = before.sha256, content.stamp
                if self._is_cached(sha256):
                    return outcome(Status.CACHED)
                content = item.fetch(None)
            data = content.data or b""
            sha256, stamp = hashlib.sha256(data).hexdigest(), content.stamp
            if self.dry_run:  # in a real run, the client's `warm` asks by hash first
                if self._is_cached(sha256):
                    return outcome(Status.CACHED)
                image = Image(sha256=sha256, size=read_header(data).size)
                (status,) = self._insist(lambda: self.client.lookup([image]))
                return outcome(
                    Status.MISSING, needed_bytes=status.redis_bytes * self.ledger.is_first(sha256)
                )
            report = self._insist(
                lambda: self.client.warm(data, allow_eviction=self.allow_eviction)
            )
            return outcome(Status.ENCODED if report.cache is CacheResult.MISS else Status.CACHED)
        except _FATAL:
            raise
        except NotAnImageError as error:
            return outcome(Status.SKIPPED, error)
        except Exception as error:  # each filesystem has errors of its own
            return outcome(Status.FAILED, error)

    def replay(self, archive: str, stamp: str | None) -> Iterator[Item] | None:
        """The members of an unchanged archive, from the report, if none of them needs reading."""

        def lines() -> Iterator[Line]:
            return (line for line in self.ledger.members(archive) if line.stamp == stamp)

        count, expected = 0, None
        for line in lines() if stamp else ():
            count, expected = count + 1, line.archive_members or expected
            if not (_settled_error(line) or (line.sha256 and self._is_cached(line.sha256))):
                return None
        return map(_from_line, lines()) if count == expected else None

    def _is_cached(self, sha256: str) -> bool:
        """In a real run, this also renews the entry, or copies it from an encoder's memory."""
        image = Image(sha256=sha256)
        if self.dry_run:
            return self._insist(lambda: _in_redis(self.client, image))
        try:
            self._insist(lambda: self.client.warm(image, allow_eviction=self.allow_eviction))
        except errors.UnknownImageError:
            return False
        return True

    def _insist(self, call: Callable[[], _T]) -> _T:
        """Overload is waited out for as long as it lasts; an absent service, for a while."""
        wait, absent_since = _FIRST_WAIT_SECONDS, None
        while True:
            try:
                return call()
            except errors.OverloadedError:
                absent_since = None
            except errors.UnavailableError:
                absent_since = absent_since or time.monotonic()
                if time.monotonic() - absent_since >= self.patience_seconds:
                    raise
            if self.stopping.wait(wait * random.uniform(0.5, 1)):
                raise errors.UnavailableError("the run is stopping")
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)


def _in_redis(client: Client, image: Image) -> bool:
    (status,) = client.lookup([image])
    if status.in_redis is None:
        raise errors.UnavailableError("the encoder gets no answer from Redis")
    return status.in_redis


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "there is no such file"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) or type(error).__name__


def _settled_error(line: Line) -> Exception | None:
    """The error that the same bytes would give again."""
    if line.status is Status.SKIPPED:
        return NotAnImageError(line.cause)
    return (
        errors.InvalidImageError(line.cause)
        if line.reason == errors.InvalidImageError.reason
        else None
    )


def _from_line(line: Line) -> Item:
    def fetch(known: str | None) -> Content:
        if known is None:
            raise errors.NotStoredError("it left the cache during the run; run again")
        return Content(line.stamp, None)

    error = _settled_error(line)
    fetcher = failing(line.source, error).fetch if error else fetch
    return Item(line.source, fetcher, line.stamp, line.archive, line.archive_members)
