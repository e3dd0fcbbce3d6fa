"""An image's orientation and displayed size, read without decoding its pixels.

A file can make this crash, or cost without bound, so services run it in a media worker.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from PIL import ExifTags, Image, TiffImagePlugin

from mmstitch.errors import InvalidImageError
from mmstitch.media.image.containers import jpeg, png
from mmstitch.media.image.containers.jxl import JxlImageFile
from mmstitch.media.image.file import OpenFile
from mmstitch.media.image.formats import format_of
from mmstitch.media.image.resolution import with_square_pixels
from mmstitch.types.layout import Size

_PREVIEW = 1  # TIFF's NewSubfileType for a reduced copy of another picture
_ORIENTATIONS = range(1, 9)


@dataclass(frozen=True)
class Header:
    """What an image file says about its picture, before any pixel is decoded."""

    size: Size  # as displayed
    orientation: int  # EXIF's 1 to 8: what is left to apply to the decoder's output
    has_more_frames: bool


def header_of(file: OpenFile) -> Header:
    image = file.image
    orientation = _orientation(file)
    size = Size(*image.size)
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        # Pillow rotates a TIFF itself while decoding, and may have rotated `.size` already.
        tags = image.tag_v2
        if tags.get(ExifTags.Base.NewSubfileType) == _PREVIEW and ExifTags.Base.SubIFDs in tags:
            raise InvalidImageError(
                "it is a camera raw file, whose first picture is a preview; export it as JPEG"
            )
        size = Size(tags[ExifTags.Base.ImageWidth], tags[ExifTags.Base.ImageLength])
        left_to_apply = 1
    else:
        left_to_apply = orientation
    size = with_square_pixels(size, image)
    if orientation >= 5:  # these four swap width and height
        size = Size(size.height, size.width)
    if size.pixels == 0:
        raise InvalidImageError(f"the picture is empty ({size})")
    return Header(size, left_to_apply, _has_more_frames(image))


def claimed_format(data: bytes) -> str | None:
    """The name of the allowed format that a file's first bytes announce."""
    format = format_of(data)
    return format.name if format else None


def _orientation(file: OpenFile) -> int:
    """From EXIF, else from XMP. Unreadable metadata leaves good pixels as they are stored."""
    if isinstance(file.image, JxlImageFile):
        return file.image.jxl.orientation
    for read_exif in _exif_readers(file):
        try:
            value = read_exif().get(ExifTags.Base.Orientation)
        except MemoryError:
            raise
        except Exception:
            continue
        if isinstance(value, int) and value in _ORIENTATIONS:
            return value
        if value is not None:
            break
    return 1


def _exif_readers(file: OpenFile) -> list[Callable[[], Image.Exif]]:
    """Where damage to one piece of metadata could hide another, each is also read alone."""
    if file.format.reader == "PNG":
        # PNG's own getexif() decodes every pixel to reach the chunks that follow them.
        chunks = png.orientation_chunks(file.original)
        each_alone = [[chunk] for chunk in chunks]
        groups = [chunks, *each_alone] if len(chunks) > 1 else each_alone
        return [partial(_exif_in_png_chunks, group) for group in groups]
    if file.format.reader == "JPEG" and file.is_repaired:
        return [partial(_exif_in_jpeg_segment, body) for body in jpeg.exif_and_xmp(file.original)]
    return [file.image.getexif]


def _exif_in_png_chunks(chunks: list[bytes]) -> Image.Exif:
    with Image.open(io.BytesIO(png.without_pixels(chunks)), formats=["PNG"]) as metadata:
        return Image.Image.getexif(metadata)


def _exif_in_jpeg_segment(body: bytes) -> Image.Exif:
    metadata = Image.Image()
    metadata.info = {"exif" if body.startswith(b"Exif") else "xmp": body}
    return metadata.getexif()


def _has_more_frames(image: Image.Image) -> bool:
    if image.format == "PSD":  # Pillow calls its layers frames, but the picture shows them all
        return False
    try:
        return bool(getattr(image, "is_animated", False))
    except Exception:  # a GIF that breaks off after a good first frame
        return False
