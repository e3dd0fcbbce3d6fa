"""A request's files, and when the gateway lets go of them.

Once an image's embedding is cached, its file is needed again only if the backend fails over and
the cache has lost the entry. A request may then wait in vLLM's queue for minutes, so its files stop
counting against the limit on requests, and are kept only while there is room for spares.
"""

from collections.abc import Sequence

from cachetools import FIFOCache

from mmstitch.media.intake import InspectedFile, require_hash
from mmstitch.runtime.budget import Reservation

Files = dict[str, bytes]  # by hash
SpareFiles = FIFOCache["Uploads", Files]

_SPARE_SHARE = 0.25  # of --max-open-request-bytes, and on top of it


def spare_files(max_open_request_bytes: int) -> SpareFiles:
    """A gateway's room for the files that are probably not needed again. The oldest go first."""
    return FIFOCache(_SPARE_SHARE * max_open_request_bytes, getsizeof=_size)


class Uploads:
    """The files of one request. It must hold the only references to them."""

    def __init__(
        self, images: Sequence[InspectedFile], reservation: Reservation, spares: SpareFiles
    ) -> None:
        """`reservation` is where the files are counted so far."""
        self._files = {require_hash(image): image.data for image in images if image.data}
        # A link that is given twice was downloaded, and counted, once.
        distinct = {id(image.data): image.data for image in images if image.data}
        self._counted_bytes = sum(map(len, distinct.values()))
        self._reservation = reservation
        self._spares = spares
        self.hashes = frozenset(self._files)

    def get(self, sha256: str) -> bytes | None:
        """An image's file. None if the request had none, or if it has been let go."""
        return self._spares.get(self, self._files).get(sha256)

    def keep_as_spares(self) -> None:
        """Call this once every embedding is cached."""
        if self._files and _size(self._files) <= self._spares.maxsize:
            self._spares[self] = self._files
        self._release()

    def drop(self) -> None:
        """Call this once no embedding will be asked for again."""
        self._spares.pop(self, None)
        self._release()

    def _release(self) -> None:
        self._files = {}
        self._reservation.shrink(self._counted_bytes)
        self._counted_bytes = 0


def _size(files: Files) -> int:
    return sum(map(len, files.values()))
