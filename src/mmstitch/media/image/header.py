"""An image's format, orientation and displayed size, read without decoding its pixels.

A file can make this crash, or cost without bound, so services run it in a media worker.
"""

import io
import struct
import warnings
import zlib
from dataclasses import dataclass

import pi_heif
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, TiffImagePlugin

from mmstitch.errors import InvalidImageError
from mmstitch.media.image.heif import has_garbled_item
from mmstitch.types.layout import Size

# Pillow's names. Its JPEG reader also opens MPO.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_PREVIEW = 1  # TIFF's NewSubfileType for a reduced copy of another picture
_PNG_SIGNATURE_BYTES = 8
_PNG_ORIENTATION_CHUNKS = (b"IHDR", b"eXIf", b"iTXt", b"tEXt", b"zTXt")

pi_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
# Pillow's own cap is below a 200-megapixel phone photo. Ours is a setting, checked in `intake`.
Image.MAX_IMAGE_PIXELS = None
# Editors write histories past Pillow's 1 MiB a chunk. Its cap on a file's text in all still holds.
PngImagePlugin.MAX_TEXT_CHUNK = 16 * 2**20
# Pillow warns about each damaged metadata field, which would let callers fill the log.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.")


@dataclass(frozen=True)
class Header:
    """What an image file says about its picture, before any pixel is decoded."""

    size: Size  # as displayed
    orientation: int  # EXIF's 1 to 8: what is left to apply to the decoder's output
    has_more_frames: bool


def open_image(data: bytes) -> ImageFile.ImageFile:
    """Open a file of an allowed format, recognised by its bytes."""
    if not data:
        raise InvalidImageError("the file is empty")
    if has_garbled_item(data):
        raise InvalidImageError("the HEIC or AVIF file's list of items is damaged")
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's readers has its own ways to fail
        if name := claimed_format(data):
            # A sound TIFF may hold samples that Pillow has no reader for.
            rare = ", or of a rare kind; save it as 8-bit RGB" if name == "TIFF" else ""
            raise InvalidImageError(f"the {name} file is damaged or cut short{rare}") from error
        raise InvalidImageError(
            "not a JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC file"
        ) from error


def header_of(image: ImageFile.ImageFile, data: bytes) -> Header:
    """The header of the image that `open_image` made of `data`."""
    orientation = _orientation(image, data)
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
    if orientation >= 5:  # these four swap width and height
        size = Size(size.height, size.width)
    if size.pixels == 0:
        raise InvalidImageError(f"the picture is empty ({size})")
    return Header(size, left_to_apply, _has_more_frames(image))


def claimed_format(data: bytes) -> str | None:
    """The allowed format that a file's first 16 bytes announce, whatever follows them."""
    Image.init()
    for name in _FORMATS:
        _, accepts = Image.OPEN.get(name, (None, None))
        if accepts and accepts(data[:16]) is True:
            return name
    return None


def _orientation(image: ImageFile.ImageFile, data: bytes) -> int:
    """From EXIF, else from XMP. Unreadable metadata leaves good pixels as they are stored."""
    try:
        if image.format == "PNG":
            # PNG's own getexif() decodes every pixel to reach the chunks that follow them.
            with Image.open(io.BytesIO(_png_metadata(data)), formats=["PNG"]) as metadata:
                exif = Image.Image.getexif(metadata)
        else:
            exif = image.getexif()
        value = exif.get(ExifTags.Base.Orientation)
    except MemoryError:
        raise
    except Exception:
        return 1
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _png_metadata(data: bytes) -> bytes:
    """A PNG with the chunks that can hold an orientation, wherever they stood, and no pixels."""
    kept = [data[:_PNG_SIGNATURE_BYTES]]
    start = _PNG_SIGNATURE_BYTES
    kind = b""
    while kind != b"IEND" and start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        end = start + length + 12  # the length, the kind and a CRC surround the body
        if kind in _PNG_ORIENTATION_CHUNKS:
            kept.append(data[start:end])
        start = end
    no_pixels = struct.pack(">I4sI", 0, b"IDAT", zlib.crc32(b"IDAT"))
    return b"".join([*kept, no_pixels])


def _has_more_frames(image: ImageFile.ImageFile) -> bool:
    try:
        return bool(getattr(image, "is_animated", False))
    except Exception:  # a GIF that breaks off after a good first frame
        return False
