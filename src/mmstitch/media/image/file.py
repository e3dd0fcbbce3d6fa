"""Opens a file of an allowed format with Pillow, and repairs one whose framing Pillow refuses."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from PIL import Image, ImageFile, PngImagePlugin

from mmstitch.errors import InvalidImageError
from mmstitch.media.image.containers import heif, ico, png
from mmstitch.media.image.containers.jxl import JxlImageFile
from mmstitch.media.image.formats import FORMAT_LIST, Format, format_of

_HEIF_READERS = ("AVIF", "HEIF")  # they share some brands, so either may be the right one
# How Pillow's decoders, and libtiff's, report that an allocation failed.
_OUT_OF_MEMORY = ("out of memory", "decoder error -9")

# Pillow's own cap is below a 200-megapixel phone photo. Ours is a setting, checked in `intake`.
Image.MAX_IMAGE_PIXELS = None
# Editors write histories past Pillow's 1 MiB a chunk. Its cap on a file's text in all still holds.
PngImagePlugin.MAX_TEXT_CHUNK = 16 * 2**20
# Pillow warns about each damaged metadata field, which would let callers fill the log.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


class DamagedImageError(InvalidImageError):
    """A reader failed on the file as it is. A repair may help."""


@dataclass(frozen=True)
class OpenFile:
    """An image file whose header has been read."""

    format: Format
    image: ImageFile.ImageFile
    data: bytes  # what `image` reads
    original: bytes  # the same before any repair, with all its metadata

    @property
    def is_repaired(self) -> bool:
        return self.data is not self.original


def open_file(data: bytes) -> OpenFile:
    if not data:
        raise InvalidImageError("the file is empty")
    format = format_of(data)
    if format is None:
        raise InvalidImageError(f"not a {FORMAT_LIST} file")
    if format.reader in _HEIF_READERS:
        data = heif.without_garbled_items(data)
    if format.reader == "ICO":
        with reading(format):
            data = ico.largest_icon(data)
        if data.startswith(png.SIGNATURE):
            return open_file(data)
    with suppress(DamagedImageError), reading(format):
        return OpenFile(format, _open(format, data), data, data)
    with reading(format, may_be_rare=format.has_unread_kinds):
        repaired = format.repair(data) if format.repair else data
        return OpenFile(format, _open(format, repaired), repaired, data)


def reopen_repaired(file: OpenFile) -> OpenFile:
    """The file again, with all the repairs that its format has."""
    repair = file.format.repair_for_decoding or file.format.repair
    assert repair is not None
    with reading(file.format):
        repaired = repair(file.original)
        return OpenFile(file.format, _open(file.format, repaired), repaired, file.original)


@contextmanager
def reading(format: Format, may_be_rare: bool = False) -> Iterator[None]:
    """Turn a reader's failure into DamagedImageError or MemoryError. Each has its own ways."""
    try:
        yield
    except (MemoryError, InvalidImageError):
        raise
    except Exception as error:
        if any(sign in str(error).lower() for sign in _OUT_OF_MEMORY):
            raise MemoryError from error
        rare = ", or of a rare kind; save it as 8-bit RGB" if may_be_rare else ""
        raise DamagedImageError(f"the {format.name} file is damaged or cut short{rare}") from error


def _open(format: Format, data: bytes) -> ImageFile.ImageFile:
    if format.reader == "JXL":
        return JxlImageFile(io.BytesIO(data))
    readers = _HEIF_READERS if format.reader in _HEIF_READERS else (format.reader,)
    return Image.open(io.BytesIO(data), formats=readers)
