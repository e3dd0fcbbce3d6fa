"""A request's images and videos, as a frontend hands them to the core."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from mmstitch.types.prompt import Image, Video

Download = Callable[[], Awaitable[bytes]]


@dataclass(frozen=True, kw_only=True)
class _HttpNames:
    """The two further ways that HTTP has of naming a file."""

    # The caller's own name for it. Alone, it means the file that last came with that name.
    uuid: str | None = None
    # For a link that still has the file of `sha256`: gets that file, if the cache needs it.
    download: Download | None = field(default=None, repr=False)


@dataclass(frozen=True)
class RequestImage(Image, _HttpNames):
    """An image of a request."""


@dataclass(frozen=True)
class RequestVideo(Video, _HttpNames):
    """A video of a request."""


# In a list of these, the images are numbered among themselves, and so are the videos.
RequestFile = RequestImage | RequestVideo


def has_only_uuid(file: RequestFile) -> bool:
    return bool(file.uuid) and file.data is None and file.sha256 is None
