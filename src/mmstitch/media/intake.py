"""Hashes a request's images and reads their headers, within the limits."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from mmstitch.errors import InvalidImageError, InvalidRequestError, LimitExceededError
from mmstitch.media.image.header import Header
from mmstitch.media.video import frame_list
from mmstitch.media.workers import jobs
from mmstitch.settings import Limits
from mmstitch.types.layout import Size
from mmstitch.types.prompt import Image, parse_sha256
from mmstitch.types.results import PlacedImage
from mmstitch.types.video import VideoInfo


@dataclass(frozen=True)
class InspectedImage:
    """An image that has passed the limits.

    With `data`, all of it was read from the file. Without, it is what the caller or the cache said.
    """

    sha256: str | None
    size: Size | None
    has_more_frames: bool = False
    orientation: int = 1  # as in Header
    data: bytes | None = field(default=None, repr=False)

    @property
    def header(self) -> Header:
        """Only for an image that came with its file."""
        assert self.data is not None
        assert self.size is not None
        return Header(self.size, self.orientation, self.has_more_frames)


@dataclass(frozen=True)
class InspectedVideo:
    """A video that has passed the limit on bytes. Without `data`, the cache has told its `info`."""

    sha256: str
    info: VideoInfo | None
    data: bytes | None = field(default=None, repr=False)

    @property
    def size(self) -> Size | None:
        return self.info.size if self.info else None


InspectedFile = InspectedImage | InspectedVideo


@contextmanager
def prefix_errors(label: str) -> Iterator[None]:
    """Prefix `label` to an InvalidRequestError from the block, to say which file it is about."""
    try:
        yield
    except InvalidRequestError as error:
        raise type(error)(f"{label}: {error}", error.field) from error


def image_label(index: int) -> str:
    return f"image {index + 1}"


def video_label(index: int) -> str:
    return f"video {index + 1}"


def media_labels(image_count: int, video_count: int) -> list[str]:
    """What an error calls each of a request's images, and then each of its videos."""
    return [*map(image_label, range(image_count)), *map(video_label, range(video_count))]


def inspect(image: Image, limits: Limits) -> InspectedImage:
    """Check one image against the limits. It blocks; a service has its `Inspector` instead."""
    if image.data is None:
        return inspect_reference(image, limits)
    sha256 = hash_file(image.data, limits)
    header = jobs.read_header(image.data, limits.max_header_seconds)
    return inspect_upload(image, sha256, header, limits)


def inspect_reference(image: Image, limits: Limits) -> InspectedImage:
    """Check an image that is given by its hash or its size, and has no file."""
    claimed_hash = None if image.sha256 is None else parse_sha256(image.sha256)
    if image.size is not None:
        check_size(image.size, limits)
    elif claimed_hash is None:
        raise InvalidImageError("it is empty: it has no bytes, hash or size")
    return InspectedImage(claimed_hash, image.size)


def hash_file(file: bytes, limits: Limits) -> str:
    check_limit(len(file), "bytes", limits.max_image_bytes, "--max-image-bytes")
    return hashlib.sha256(file).hexdigest()


def inspect_upload(image: Image, sha256: str, header: Header, limits: Limits) -> InspectedImage:
    """Check a file's hash and header against the limits, and against what its caller claims."""
    check_size(header.size, limits)
    check_claimed_hash(image, sha256)
    if image.size not in (None, header.size):
        raise InvalidImageError(f"it is displayed at {header.size}, not {image.size}")
    return InspectedImage(
        sha256=sha256,
        size=header.size,
        has_more_frames=header.has_more_frames,
        orientation=header.orientation,
        data=image.data,
    )


def check_claimed_hash(image: Image, sha256: str) -> None:
    if image.sha256 is not None and parse_sha256(image.sha256) != sha256:
        raise InvalidImageError(f"its bytes hash to {sha256}, not {image.sha256.lower()}")


def require_hash(image: InspectedFile | PlacedImage) -> str:
    """The image's hash. Raises InvalidRequestError for an image given by size alone."""
    if image.sha256 is None:
        raise InvalidRequestError("a size alone names no image: give its bytes or its hash")
    return image.sha256


def check_request_pixels(images: Sequence[InspectedImage], limits: Limits) -> None:
    pixels = sum(image.size.pixels for image in images if image.size)
    check_limit(pixels, "pixels in all", limits.max_request_pixels, "--max-request-pixels")


def check_listed_frames(file: bytes, size: Size, limits: Limits) -> None:
    """Hold each frame of a frame list to the limits on an image."""
    for position, frame in enumerate(frame_list.unpack(file).frames):
        with prefix_errors(frame_list.frame_label(position)):
            check_limit(len(frame.file), "bytes", limits.max_image_bytes, "--max-image-bytes")
            check_size(size, limits)


def check_size(size: Size, limits: Limits) -> None:
    if min(size) < 1:
        raise InvalidImageError(f"the picture is empty ({size})")
    check_limit(size.pixels, "pixels", limits.max_image_pixels, "--max-image-pixels")
    # Resizing takes memory in proportion to a side's length, however thin the picture.
    check_limit(max(size), "pixels along a side", limits.max_image_side, "--max-image-side")


def check_limit(amount: int, unit: str, limit: int, flag: str) -> None:
    """Raise LimitExceededError, naming the flag that sets the limit, if `amount` is over it."""
    if amount > limit:
        raise LimitExceededError(f"{amount} {unit} is over the limit of {limit} ({flag})")
