"""One thing to warm, and what became of it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from pydantic import BaseModel

from mmstitch import Image, Video
from mmstitch.errors import InvalidRequestError, MmstitchError


class NotAnImageError(InvalidRequestError):
    """Something that was merely found along the way, and is to be skipped."""

    reason = "NOT_AN_IMAGE"


@dataclass(frozen=True)
class Content:
    """A fetched file, with a stamp by which a later run can tell that it has not changed."""

    stamp: str | None  # changes whenever the bytes do: a size and time, or an ETag
    data: bytes | None  # None if the stamp is the one that the caller knew


@dataclass(frozen=True)
class Item:
    """One file to warm, not yet read."""

    name: str
    # Takes the stamp that the caller knows, if any. Raises OSError or one of our errors.
    fetch: Callable[[str | None], Content]
    stamp: str | None = None  # where it is known before the fetch
    archive: str | None = None
    # On an archive's last member: how many it has. A report with all of them can stand for it.
    archive_members: int | None = None
    id: str | int | None = None  # the user's own, from --keep-column


def failing(name: str, error: Exception) -> Item:
    """An item whose fetch raises `error`, so that a bad source is reported like a bad file."""

    def fetch(known: str | None) -> Content:
        raise error

    return Item(name, fetch)


def holding(name: str, data: bytes, stamp: str | None = None) -> Item:
    """An item that has been read already, as part of a stream."""
    return Item(name, lambda known: Content(stamp, data), stamp=stamp)


class Status(StrEnum):
    """What became of an item."""

    ENCODED = "encoded"
    CACHED = "cached"
    MISSING = "missing"  # in a dry run
    SKIPPED = "skipped"
    FAILED = "failed"


class ReportLine(BaseModel):
    """A line of a report. docs/warming.md is the specification."""

    version: Literal[1]
    source: str
    sha256: str | None
    status: Status
    cause: str | None
    reason: str | None = None
    stamp: str | None = None
    archive: str | None = None
    archive_members: int | None = None
    id: str | int | None = None


@dataclass(frozen=True)
class Outcome:
    """The result of warming one item."""

    line: ReportLine
    needed_bytes: int = 0  # of Redis memory, in a dry run


@dataclass(frozen=True)
class ReadItem:
    """An item, and what reading it has given so far."""

    item: Item
    stamp: str | None
    sha256: str | None
    file: Image | Video | None  # None if it is unchanged, so that the report had its hash

    def outcome(
        self, status: Status, error: Exception | None = None, needed_bytes: int = 0
    ) -> Outcome:
        line = ReportLine(
            version=1,
            source=self.item.name,
            sha256=self.sha256,
            status=status,
            cause=error and _cause(error),
            reason=error.reason if isinstance(error, MmstitchError) else None,
            stamp=self.stamp,
            archive=self.item.archive,
            archive_members=self.item.archive_members,
            id=self.item.id,
        )
        return Outcome(line, needed_bytes)


def _cause(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "there is no such file"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) or type(error).__name__
