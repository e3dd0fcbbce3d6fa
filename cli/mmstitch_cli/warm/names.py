"""What a name says about the thing that it names."""

import re
from dataclasses import dataclass

_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|mpo|png|webp|gif|bmp|tiff?|avif|hei[cf])$", re.I)
_ARCHIVE_SUFFIX = re.compile(r"\.(tar|tgz|tar\.(gz|bz2|xz))$", re.I)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.I)
_SOURCE_COLUMN = re.compile(
    r"(image|img|photo|picture|file)?(path|url|uri|link)s?|(image|img|photo|picture|file|source)s?"
    r"|(image)?filename|imagefile|src"
)


@dataclass(frozen=True)
class ListEntry:
    """An entry of a list. Without a path or URL in it, it has a problem or is an empty cell."""

    line: int
    text: str = ""
    problem: str | None = None
    may_be_heading: bool = False  # then it counts only if there is such a file


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_SUFFIX.search(name))


def is_archive_name(name: str) -> bool:
    return bool(_ARCHIVE_SUFFIX.search(name))


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def is_source_column(heading: str, wanted: str | None) -> bool:
    """Whether this is the column that was asked for or, if none was, one of the usual names."""
    if wanted:
        return _plain(heading) == _plain(wanted)
    return bool(_SOURCE_COLUMN.fullmatch(_plain(heading)))


def _plain(heading: str) -> str:
    return re.sub(r"[\s_-]", "", heading.casefold())
