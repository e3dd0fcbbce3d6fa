"""A service's intake of images: `mmstitch.media.intake`, off the event loop and shared fairly."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from cachetools import LRUCache

from mmstitch.media import intake
from mmstitch.media.image.header import Header
from mmstitch.media.intake import InspectedImage, check_limit, image_label, prefix_errors
from mmstitch.media.quarantine import Quarantine
from mmstitch.media.workers import jobs
from mmstitch.runtime.priority import Priority, PrioritySemaphore, run_to_end
from mmstitch.runtime.small_jobs import SMALL_FILE_BYTES, SmallJobs
from mmstitch.settings import DEFAULT_NAMESPACE, Limits
from mmstitch.types.prompt import Image

# A header takes a millisecond. Several readers are for the files that hold one up for seconds.
_READERS = 3
_KNOWN_HEADERS = 20_000


class Inspector:
    """Hashes images, and reads their headers in media workers. A known file is only hashed."""

    def __init__(self, limits: Limits, quarantine: Quarantine) -> None:
        self._limits = limits
        self._quarantine = quarantine
        # By namespace too, or a fast reply would tell one tenant what another has sent.
        self._headers: LRUCache[tuple[str, str], Header] = LRUCache(_KNOWN_HEADERS)
        self._slots = PrioritySemaphore(_READERS, spare=1)
        self._threads = ThreadPoolExecutor(self._slots.max_holders, "header")
        self._small_jobs = SmallJobs(self._slots, self._threads)

    async def inspect(self, image: Image, namespace: str, is_live: bool = True) -> InspectedImage:
        """Check one image against the limits, and against what its caller claims."""
        file = image.data
        if file is None:
            return intake.inspect_reference(image, self._limits)
        sha256 = await self.hash_file(file, namespace)
        header = self._headers.get((namespace, sha256))
        if header is None:
            priority = Priority(namespace=namespace, is_live=is_live)
            header = await self._read_header(file, priority, sha256)
        return intake.inspect_upload(image, sha256, header, self._limits)

    async def hash_file(self, file: bytes, namespace: str) -> str:
        """Raises for a file that is too large, or in quarantine."""
        if len(file) <= SMALL_FILE_BYTES:  # hashing it costs less than handing it to a thread
            sha256 = intake.hash_file(file, self._limits)
        else:
            sha256 = await asyncio.to_thread(intake.hash_file, file, self._limits)
        self._quarantine.check(namespace, sha256)
        return sha256

    async def inspect_all(
        self, images: Sequence[Image], namespace: str, names: Sequence[str] = ()
    ) -> list[InspectedImage]:
        """Inspect a request's images in turn. An error names its image by `names`, or by number."""
        check_limit(len(images), "images", self._limits.max_request_images, "--max-request-images")
        inspected = []
        for index, image in enumerate(images):
            with prefix_errors(names[index] if names else image_label(index)):
                inspected.append(await self.inspect(image, namespace))
        intake.check_request_pixels(inspected, self._limits)
        return inspected

    async def _read_header(self, file: bytes, priority: Priority, sha256: str) -> Header:
        namespace = priority.namespace
        read = partial(jobs.read_header, file, self._limits.max_header_seconds)
        try:
            if not priority.is_live and len(file) <= SMALL_FILE_BYTES:
                header = await self._small_jobs.run(priority, read)
            else:
                async with self._slots.take(priority):
                    self._quarantine.check(namespace, sha256)  # a copy of it may have been ahead
                    header = await run_to_end(self._threads, read)
        except jobs.HARMFUL_FILE_ERRORS as error:
            raise self._quarantine.add(namespace, sha256, error) from None
        self._headers[namespace, sha256] = header
        return header


def inspect_files(
    images: Sequence[Image], limits: Limits, names: Sequence[str] = ()
) -> list[InspectedImage]:
    """`Inspector.inspect_all` for a command, which has no event loop."""
    inspector = Inspector(limits, Quarantine())
    return asyncio.run(inspector.inspect_all(images, DEFAULT_NAMESPACE, names))
