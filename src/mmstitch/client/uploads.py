"""Decides which of a request's images go as bytes, and which by hash."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from mmstitch.client.inputs import ImageLike, as_images
from mmstitch.errors import InvalidImageError, UnknownImageError
from mmstitch.types.prompt import Image
from mmstitch.v1 import image_pb2
from mmstitch.wire.prompts import image_to_proto


class ImageUploads:
    """One request's images, and which of their files the gateway has asked for.

    At first all go by hash. Creating it reads and hashes the files.
    """

    def __init__(self, images: Sequence[ImageLike], on_upload: Callable[[int], None]) -> None:
        """`on_upload` is called with the length of each file that goes into a request."""
        self._on_upload = on_upload
        numbered = enumerate(as_images(images), start=1)
        self._images = [_with_hash(image, number) for number, image in numbered]
        self._wanted: set[str] = set()

    def images(self) -> list[image_pb2.Image]:
        """The images for the next attempt."""
        unsent = set(self._wanted)
        images = []
        for image in self._images:
            if image.data is not None and image.sha256 in unsent:
                unsent.remove(image.sha256)  # a repeat in the same request goes by hash
                self._on_upload(len(image.data))
                images.append(image)
            else:
                images.append(replace(image, data=None))
        return list(map(image_to_proto, images))

    @contextmanager
    def adding_missing_files(self) -> Iterator[None]:
        """Suppress an UnknownImageError for files that we have: the next attempt sends them."""
        try:
            yield
        except UnknownImageError as error:
            ours = {image.sha256 for image in self._images if image.data is not None}
            if not ours.issuperset(error.hashes) or self._wanted.issuperset(error.hashes):
                raise
            self._wanted.update(error.hashes)


def _with_hash(image: Image, number: int) -> Image:
    if image.data is None:
        return image
    if not image.data:  # on the wire, no bytes would mean "by hash"
        raise InvalidImageError(f"image {number}: the file is empty")
    sha256 = hashlib.sha256(image.data).hexdigest()
    if image.sha256 and image.sha256.lower() != sha256:
        raise InvalidImageError(f"image {number}: its bytes hash to {sha256}, not {image.sha256}")
    return replace(image, sha256=sha256)
