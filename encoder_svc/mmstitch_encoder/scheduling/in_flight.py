"""The state that simultaneous calls for one image share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from mmstitch.cache.entry import Entry
from mmstitch.cache.keys import Key
from mmstitch.runtime.priority import Priority
from mmstitch.types.cache_reports import CacheStatus


@dataclass
class InFlightImage:
    """An image or a video that at least one call is asking for.

    A call can miss in Redis just before another call's write lands, and then take a while to get
    its file. It finds the finished entry here, even if the memory tier did not keep it.
    """

    calls: int = 0
    status: CacheStatus | None = None  # what its file has told, once an encode has started
    priority: Priority = field(default_factory=Priority)
    encoded: Entry | None = None


class InFlightImages:
    """The images that have open calls. Each is forgotten when its last call ends."""

    def __init__(self) -> None:
        self._images: dict[Key, InFlightImage] = {}

    def get(self, key: Key) -> InFlightImage | None:
        return self._images.get(key)

    @contextmanager
    def open(self, key: Key) -> Iterator[InFlightImage]:
        image = self._images.setdefault(key, InFlightImage())
        image.calls += 1
        try:
            yield image
        finally:
            image.calls -= 1
            if not image.calls:
                del self._images[key]
