"""Takes one item from its source to the cache."""

import hashlib
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from mmstitch import CacheResult, Client, Image, Video, errors
from mmstitch.client.inputs import as_file
from mmstitch.media.workers import jobs
from mmstitch.settings import Limits
from mmstitch.wire.features import NO_VIDEO_ERRORS
from mmstitch_cli.warm.items import Content, Item, NotAnImageError, ReportLine, Status, failing
from mmstitch_cli.warm.ledger import Ledger
from mmstitch_cli.warm.names import is_image_name, is_video_name

_T = TypeVar("_T")

_FIRST_WAIT_SECONDS = 0.1
_MAX_WAIT_SECONDS = 5.0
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
    """The result of warming one item."""

    line: ReportLine
    needed_bytes: int = 0  # of Redis memory, in a dry run


@dataclass(frozen=True)
class Warmer:
    """Warms items through the gateway, reading and uploading only what the cache lacks."""

    client: Client
    ledger: Ledger
    takes_video: bool
    fills_store: bool  # for a dry run: whether the store counts, or Redis
    dry_run: bool
    allow_eviction: bool
    patience_seconds: float  # with a service that cannot be reached
    stopping: threading.Event

    def process(self, item: Item) -> Outcome:
        """Warm one item. Its own failure is an outcome; one that ends the run is raised."""
        sha256 = None
        file = None
        stamp = item.stamp

        def outcome(
            status: Status, error: Exception | None = None, needed_bytes: int = 0
        ) -> Outcome:
            line = ReportLine(
                version=1,
                source=item.name,
                sha256=sha256,
                status=status,
                cause=error and _cause(error),
                reason=error.reason if isinstance(error, errors.MmstitchError) else None,
                stamp=stamp,
                archive=item.archive,
                archive_members=item.archive_members,
                id=item.id,
            )
            return Outcome(line, needed_bytes)

        try:
            before = self.ledger.previous(item.name)
            content = item.fetch(before.stamp if before and before.sha256 else None)
            if content.data is None and before and before.sha256:
                # The file is unchanged, so the report has its hash.
                sha256 = before.sha256
                stamp = content.stamp
                if self._is_hash_cached(item.name, sha256):
                    return outcome(Status.CACHED)
                content = item.fetch(None)
            data = content.data or b""
            sha256 = hashlib.sha256(data).hexdigest()
            stamp = content.stamp
            file = as_file(data)
            if isinstance(file, Video) and not self.takes_video:
                raise errors.InvalidRequestError("it is a video, and the gateway takes none")
            if self.dry_run:  # in a real run, the client's `warm` asks by hash first
                if self._is_cached(replace(file, data=None, sha256=sha256)):
                    return outcome(Status.CACHED)
                return outcome(Status.MISSING, needed_bytes=self._needed_bytes(sha256, file))
            report = self._with_retries(
                lambda: self.client.warm(file, allow_eviction=self.allow_eviction)
            )
            return outcome(Status.ENCODED if report.cache is CacheResult.MISS else Status.CACHED)
        except _FATAL as error:
            if isinstance(file, Video) and isinstance(error, NO_VIDEO_ERRORS):
                return outcome(Status.FAILED, error)  # the images can still be warmed
            raise
        except NotAnImageError as error:
            return outcome(Status.SKIPPED, error)
        except Exception as error:  # each filesystem has errors of its own
            return outcome(Status.FAILED, error)

    def replay(self, archive: str, stamp: str | None) -> Iterator[Item] | None:
        """The members of an unchanged archive, from the report, if none of them needs reading."""

        def lines() -> Iterator[ReportLine]:
            return (line for line in self.ledger.members(archive) if line.stamp == stamp)

        if not stamp:
            return None
        count = 0
        expected = None
        for line in lines():
            count += 1
            expected = line.archive_members or expected
            if line.status is Status.SKIPPED and self.takes_video and is_video_name(line.source):
                return None  # the gateway took no video then
            if _permanent_error(line):
                continue
            if not (line.sha256 and self._is_hash_cached(line.source, line.sha256)):
                return None
        return map(_from_line, lines()) if count == expected else None

    def _needed_bytes(self, sha256: str, file: Image | Video) -> int:
        """The Redis memory that a missing file would take. A duplicate takes none."""
        if isinstance(file, Image):
            header = jobs.read_header(file.data or b"", Limits().max_header_seconds)
            file = Image(sha256=sha256, size=header.size)
        (status,) = self._with_retries(lambda: self.client.lookup([file], upload_videos=True))
        return status.redis_bytes if self.ledger.is_first(sha256) else 0

    def _is_hash_cached(self, name: str, sha256: str) -> bool:
        """A report does not say whether a hash is a video's. A name that misleads costs a read."""
        if not (self.takes_video and is_video_name(name)) and self._is_cached(Image(sha256=sha256)):
            return True
        if self.takes_video and not is_image_name(name):
            with suppress(*NO_VIDEO_ERRORS):
                return self._is_cached(Video(sha256=sha256))
        return False

    def _is_cached(self, image: Image | Video) -> bool:
        """In a real run, this also renews the entry, or copies it from an encoder's memory."""
        if self.dry_run:
            return self._with_retries(lambda: _is_held(self.client, image, self.fills_store))
        try:
            self._with_retries(lambda: self.client.warm(image, allow_eviction=self.allow_eviction))
        except errors.UnknownImageError:
            return False
        return True

    def _with_retries(self, call: Callable[[], _T]) -> _T:
        """Retry with backoff: for as long as an overload lasts, and for a while in an outage."""
        wait = _FIRST_WAIT_SECONDS
        absent_since = None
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
            wait = min(2 * wait, _MAX_WAIT_SECONDS)


def _is_held(client: Client, image: Image | Video, by_store: bool) -> bool:
    (status,) = client.lookup([image])
    is_held = status.in_store if by_store else status.in_redis
    if is_held is None:
        tier = "the store" if by_store else "Redis"
        raise errors.UnavailableError(f"the encoder gets no answer from {tier}")
    return is_held


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "there is no such file"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) or type(error).__name__


def _permanent_error(line: ReportLine) -> Exception | None:
    """The error that the same bytes would give again."""
    if line.status is Status.SKIPPED:
        return NotAnImageError(line.cause)
    if line.reason == errors.InvalidImageError.reason:
        return errors.InvalidImageError(line.cause)
    if line.reason == errors.InvalidVideoError.reason:
        return errors.InvalidVideoError(line.cause)
    return None


def _from_line(line: ReportLine) -> Item:
    def fetch(known: str | None) -> Content:
        if known is None:
            raise errors.NotStoredError("it left the cache during the run; run again")
        return Content(line.stamp, None)

    error = _permanent_error(line)
    return Item(
        name=line.source,
        fetch=failing(line.source, error).fetch if error else fetch,
        stamp=line.stamp,
        archive=line.archive,
        archive_members=line.archive_members,
    )
