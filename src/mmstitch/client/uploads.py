"""Decides which of a request's images and videos go as bytes, and which by hash."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from mmstitch.client.inputs import ImageLike, VideoLike, as_images, as_videos
from mmstitch.errors import InvalidImageError, InvalidVideoError, UnknownImageError
from mmstitch.media.image.containers.tiff import has_unequal_resolutions
from mmstitch.types.prompt import Image, Video
from mmstitch.v1 import image_pb2, video_pb2
from mmstitch.wire.prompts import image_to_proto
from mmstitch.wire.videos import video_to_proto

_File = TypeVar("_File", Image, Video)


class Uploads:
    """One request's images and videos, and which of their files the gateway has asked for.

    At first all go by hash. Creating it reads and hashes the files.
    """

    def __init__(
        self,
        images: Sequence[ImageLike],
        videos: Sequence[VideoLike],
        on_upload: Callable[[int], None],
    ) -> None:
        """`on_upload` is called with the length of each file that goes into a request."""
        self._on_upload = on_upload
        self._images = [_with_hash(image, index) for index, image in enumerate(as_images(images))]
        self._videos = [_with_hash(video, index) for index, video in enumerate(as_videos(videos))]
        self._wanted: set[str] = set()

    def images(self) -> list[image_pb2.Image]:
        """The images for the next attempt."""
        return list(map(image_to_proto, self._to_send(self._images)))

    def videos(self) -> list[video_pb2.Video]:
        """The videos for the next attempt."""
        return list(map(video_to_proto, self._to_send(self._videos)))

    def want_videos(self) -> None:
        """Send the videos' files from now on, unasked."""
        self._wanted.update(video.sha256 for video in self._videos if video.sha256)

    def want_faxes(self) -> None:
        """Send the files for which `needs_upload` holds from now on, unasked."""
        self._wanted.update(str(image.sha256) for image in self._images if needs_upload(image))

    @contextmanager
    def adding_missing_files(self) -> Iterator[None]:
        """Suppress an UnknownImageError for files that we have: the next attempt sends them."""
        try:
            yield
        except UnknownImageError as error:
            files: list[Image | Video] = [*self._images, *self._videos]
            ours = {file.sha256 for file in files if file.data is not None}
            if not ours.issuperset(error.hashes) or self._wanted.issuperset(error.hashes):
                raise
            self._wanted.update(error.hashes)

    def _to_send(self, files: Sequence[_File]) -> list[_File]:
        unsent = set(self._wanted)
        sent = []
        for file in files:
            if file.data is not None and file.sha256 in unsent:
                unsent.remove(file.sha256)  # a repeat in the same request goes by hash
                self._on_upload(len(file.data))
                sent.append(file)
            else:
                sent.append(replace(file, data=None))
        return sent


def needs_upload(image: Image) -> bool:
    """Whether its hash may name an entry of release 0.1 that is wrong, which only its file shows.

    That release did not give a fax square pixels.
    """
    return image.data is not None and has_unequal_resolutions(image.data)


def _with_hash(file: _File, index: int) -> _File:
    if file.data is None:
        return file
    is_video = isinstance(file, Video)
    invalid = InvalidVideoError if is_video else InvalidImageError
    label = f"video {index + 1}" if is_video else f"image {index + 1}"
    if not file.data:  # on the wire, no bytes would mean "by hash"
        raise invalid(f"{label}: the file is empty")
    sha256 = hashlib.sha256(file.data).hexdigest()
    if file.sha256 and file.sha256.lower() != sha256:
        raise invalid(f"{label}: its bytes hash to {sha256}, not {file.sha256}")
    return replace(file, sha256=sha256)
