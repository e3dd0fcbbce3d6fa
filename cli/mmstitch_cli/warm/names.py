"""What a name says about the thing that it names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|mpo|png|webp|gif|bmp|tiff?|avif|hei[cf])$", re.I)
_VIDEO_SUFFIX = re.compile(r"\.(mp4|m4v|mov|webm|mkv)$", re.I)
_ARCHIVE_SUFFIX = re.compile(r"\.(tar|tgz|tar\.(gz|bz2|xz))$", re.I)
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.I)
_SOURCE_COLUMN = re.compile(
    r"(image|img|photo|picture|file)?(path|url|uri|link)s?|(image|img|photo|picture|file|source)s?"
    r"|(image)?filename|imagefile|src"
)
_VIDEO_COLUMN = re.compile(r"(video|clip)(path|url|uri|link|file|filename)?s?")


@dataclass(frozen=True)
class ListEntry:
    """An entry of a list. Without a path or URL in it, it has a problem or is an empty cell."""

    line: int
    text: str = ""
    problem: str | None = None
    may_be_heading: bool = False  # then it counts only if there is such a file


def is_image_name(name: str) -> bool:
    return bool(_IMAGE_SUFFIX.search(name))


def is_video_name(name: str) -> bool:
    return bool(_VIDEO_SUFFIX.search(name))


def is_archive_name(name: str) -> bool:
    return bool(_ARCHIVE_SUFFIX.search(name))


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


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
