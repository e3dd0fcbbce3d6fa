"""What a name says about the thing that it names."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from mmstitch.errors import InvalidRequestError

_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|png|webp|gif|bmp|tiff?|avif|hei[cf]|hif|jxl|jp[2fx]|j2[ck]|ico"
    r"|p[bgpn]m|tga|psd|qoi|dds|pcx|sgi|ras)$",
    re.I,
)
_VIDEO_SUFFIX = re.compile(r"\.(mp4|m4v|mov|webm|mkv)$", re.I)
_ARCHIVE_SUFFIX = re.compile(r"\.(tar|tgz|tar\.(gz|bz2|xz)|zip)$", re.I)
# pandas' manual adds the codec's name, though the file is Parquet all the same.
_PARQUET_SUFFIX = re.compile(r"\.(parquet(\.(gzip|snappy|zstd))?|parq|pq)$", re.I)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.I)
_SOURCE_COLUMN = re.compile(
    r"(image|img|photo|picture|file)?(path|url|uri|link)s?|(image|img|photo|picture|file|source)s?"
    r"|(image)?filename|imagefile|src"
)
_VIDEO_COLUMN = re.compile(r"(video|clip)(path|url|uri|link|file|filename)?s?")


@dataclass(frozen=True)
class ListEntry:
    """An entry of a list. Without a path, a URL or bytes, it has a problem or is an empty cell."""

    line: int
    text: str = ""
    problem: str | None = None
    may_be_heading: bool = False  # then it counts only if there is such a file
    data: bytes | None = field(default=None, repr=False)  # a file that the list itself holds
    place_in_line: int = 0  # from 1, where a line holds several entries
    id: str | int | None = None  # from --keep-column


@dataclass(frozen=True)
class Columns:
    """The columns or fields that the user has named."""

    source: str | None = None  # --column
    kept: str | None = None  # --keep-column

    def find_kept(self, headings: Sequence[str]) -> int | None:
        """Raises InvalidRequestError if --keep-column names none of them."""
        if not self.kept:
            return None
        if found := source_columns(headings, self.kept):
            return found[0]
        listed = f"only {', '.join(headings)}" if headings else "nor any header"
        raise InvalidRequestError(f"it has no column {self.kept!r} for --keep-column, {listed}")


def as_id(value: object) -> str | int | None:
    """A cell as the report has it. Whole numbers stay numbers, and bytes become hexadecimal."""
    if value is None or (isinstance(value, int) and not isinstance(value, bool)):
        return value
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, float) and value.is_integer():  # as pandas saves a column with gaps
        return int(value)
    return str(value)


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_SUFFIX.search(name))


def is_video_name(name: str) -> bool:
    return bool(_VIDEO_SUFFIX.search(name))


def is_archive_name(name: str) -> bool:
    return bool(_ARCHIVE_SUFFIX.search(name))


def is_parquet_name(name: str) -> bool:
    return bool(_PARQUET_SUFFIX.search(name))


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def looks_like_source(text: str) -> bool:
    return is_url(text) or is_image_name(text) or is_archive_name(text)


def source_columns(headings: Sequence[str], wanted: str | None) -> list[int]:
    """The columns with the name that was asked for or, if none was, with one of the usual names.

    A column of videos counts only where there is no other.
    """
    plain = list(enumerate(map(_plain, headings)))
    if wanted:
        return [column for column, heading in plain if heading == _plain(wanted)]
    usual = [column for column, heading in plain if _SOURCE_COLUMN.fullmatch(heading)]
    return usual or [column for column, heading in plain if _VIDEO_COLUMN.fullmatch(heading)]


def _plain(heading: str) -> str:
    return re.sub(r"[\s_-]", "", heading.casefold())
