"""Takes items from their sources to the cache."""

import hashlib
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

from mmstitch import CacheResult, Client, Image, ImageReport, Video, errors
from mmstitch.client.inputs import as_file
from mmstitch.client.uploads import needs_upload
from mmstitch.media.workers import jobs
from mmstitch.settings import Limits
from mmstitch.types.results import WarmResult
from mmstitch.wire.features import NO_VIDEO_ERRORS
from mmstitch.wire.warm_batch import MAX_BATCH_IMAGES
from mmstitch_cli.warm.items import (
    Content,
    Item,
    NotAnImageError,
    Outcome,
    ReadItem,
    ReportLine,
    Status,
    failing,
)
from mmstitch_cli.warm.ledger import Ledger
from mmstitch_cli.warm.names import is_image_name, is_video_name

_T = TypeVar("_T")

_FIRST_WAIT_SECONDS = 0.1
_MAX_WAIT_SECONDS = 5.0
# Each is a process. If every thread started one, a small machine would not start them in time.
_HEADER_READERS = threading.Semaphore(2)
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
class Warmer:
    """Warms items through the gateway, reading and uploading only what the cache lacks."""

    client: Client
    ledger: Ledger
    takes_video: bool
    takes_batches: bool  # never in a dry run, because they write
    fills_store: bool  # for a dry run: whether the store counts, or Redis
    dry_run: bool
    allow_eviction: bool
    patience_seconds: float  # with a service that cannot be reached
    stopping: threading.Event

    def read(self, item: Item) -> ReadItem | Outcome:
        """Fetch and hash an item, unless the report has its hash. A failure is its outcome."""
        try:
            before = self.ledger.previous(item.name)
            content = item.fetch(before.stamp if before and before.sha256 else None)
            if content.data is None and before and before.sha256:
                return ReadItem(item, content.stamp, before.sha256, file=None)
            return _hashed(item, content)
        except _FATAL:
            raise
        except Exception as error:  # each filesystem has errors of its own
            return _failure(ReadItem(item, item.stamp, sha256=None, file=None), error)

    def warm(self, batch: Sequence[ReadItem]) -> Iterator[Outcome]:
        """The outcome of each item. An item's own failure is one; one that ends the run is raised.

        The images go together: first their hashes, and then the files that the cache lacks.
        Whatever that leaves open goes alone, with retries.
        """
        together = [read for read in batch if self._can_batch(read)]
        alone = [read for read in batch if not self._can_batch(read)]
        missing = []
        hashes = [Image(sha256=read.sha256) for read in together]
        for read, result in zip(together, self._warm_batch(hashes), strict=True):
            if isinstance(result, ImageReport):
                yield read.outcome(Status.CACHED)
            elif read.file and isinstance(result, errors.UnknownImageError):
                missing.append(read)
            else:
                alone.append(read)

        files = [read.file for read in missing if isinstance(read.file, Image)]
        for read, result in zip(missing, self._warm_batch(files), strict=True):
            if isinstance(result, ImageReport):
                yield read.outcome(_status_of(result))
            elif isinstance(result, errors.InvalidRequestError | errors.NotStoredError):
                yield _failure(read, result)
            else:
                alone.append(read)
        yield from map(self._warm_alone, alone)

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
            if not (line.sha256 or _permanent_error(line)):
                return None
        if count != expected:
            return None
        to_check = (line for line in lines() if not _permanent_error(line))
        while some := list(islice(to_check, MAX_BATCH_IMAGES)):
            if not self._are_all_cached(some):
                return None
        return map(_from_line, lines())

    def _are_all_cached(self, lines: Sequence[ReportLine]) -> bool:
        if self.takes_batches:
            results = self._warm_batch([Image(sha256=line.sha256) for line in lines])
            pairs = zip(lines, results, strict=True)
            lines = [line for line, result in pairs if not isinstance(result, ImageReport)]
        return all(self._is_hash_cached(line.source, str(line.sha256)) for line in lines)

    def _can_batch(self, read: ReadItem) -> bool:
        if not self.takes_batches:
            return False
        if read.file is None:
            return not is_video_name(read.item.name)
        return isinstance(read.file, Image) and not needs_upload(read.file)

    def _warm_batch(self, images: Sequence[Image]) -> Sequence[WarmResult | None]:
        """A result for each image, or None for each if the call as a whole has failed."""
        if not images:
            return []
        try:
            return self.client.warm_batch(images, allow_eviction=self.allow_eviction)
        except errors.MmstitchError:
            return [None] * len(images)

    def _warm_alone(self, read: ReadItem) -> Outcome:
        try:
            if read.file is None:
                if self._is_hash_cached(read.item.name, str(read.sha256)):
                    return read.outcome(Status.CACHED)
                read = _hashed(read.item, read.item.fetch(None))
            file = read.file
            assert file is not None
            if isinstance(file, Video) and not self.takes_video:
                raise errors.InvalidRequestError("it is a video, and the gateway takes none")
            if self.dry_run:
                return self._foretell(read, file)
            report = self._with_retries(
                lambda: self.client.warm(file, allow_eviction=self.allow_eviction)
            )
            return read.outcome(_status_of(report))
        except _FATAL as error:
            if isinstance(read.file, Video) and isinstance(error, NO_VIDEO_ERRORS):
                return _failure(read, error)  # the images can still be warmed
            raise
        except Exception as error:  # each filesystem has errors of its own
            return _failure(read, error)

    def _foretell(self, read: ReadItem, file: Image | Video) -> Outcome:
        """The outcome in a dry run."""
        if self._is_cached(replace(file, data=None, sha256=read.sha256)):
            return read.outcome(Status.CACHED)
        return read.outcome(Status.MISSING, needed_bytes=self._needed_bytes(str(read.sha256), file))

    def _needed_bytes(self, sha256: str, file: Image | Video) -> int:
        """The Redis memory that a missing file would take. A duplicate takes none."""
        if isinstance(file, Image):
            with _HEADER_READERS:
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


def _hashed(item: Item, content: Content) -> ReadItem:
    data = content.data or b""
    return ReadItem(item, content.stamp, hashlib.sha256(data).hexdigest(), as_file(data))


def _status_of(report: ImageReport) -> Status:
    return Status.ENCODED if report.cache is CacheResult.MISS else Status.CACHED


def _failure(read: ReadItem, error: Exception) -> Outcome:
    status = Status.SKIPPED if isinstance(error, NotAnImageError) else Status.FAILED
    return read.outcome(status, error)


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
