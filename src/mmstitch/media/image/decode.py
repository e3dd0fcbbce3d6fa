"""From a file's bytes to 8-bit RGB. Only the encoder calls this.

The decoder writes into a buffer that its caller provides, and the pixels stay as the file stores
them. So the buffer and the file's Header are all that has to pass from one process to another.
"""

import numpy as np
from PIL import ExifTags, Image, ImageFile

from mmstitch.errors import InvalidImageError
from mmstitch.media.image.header import Header, open_image
from mmstitch.media.image.pixels import BYTES_PER_PIXEL, Pixels, as_pillow, size_of
from mmstitch.memory.arena import Allocate, allocate_on_heap
from mmstitch.types.layout import Size

_WHITE_IS_ZERO = 0
_OPAQUE = 255
# Pillow's readers for these fill the memory that the image already has.
_DECODE_IN_PLACE = ("JPEG", "MPO", "PNG")
# By EXIF orientation: the axes of the stored pixels to mirror. From 5 on, a transpose follows.
_MIRRORED_AXES = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}
_FIRST_TRANSPOSED = 5


def decode(data: bytes, header: Header, allocate: Allocate = allocate_on_heap) -> Pixels:
    """The first frame, upright, with alpha over white."""
    buffer = allocate(decoded_bytes(header.size))
    decode_into(buffer, data, header)
    return upright(buffer, header)


def decoded_bytes(size: Size) -> int:
    return size.pixels * BYTES_PER_PIXEL


def decode_into(buffer: memoryview, data: bytes, header: Header) -> None:
    """Fill a buffer of `decoded_bytes` with the first frame, with alpha over white."""
    image = open_image(data)
    if image.mode in ("I", "F"):
        raise InvalidImageError(
            "its samples are signed, 32-bit or floating-point numbers, which have no one "
            "appearance; save it with 8 or 16 bits a channel"
        )
    target = _as_stored(buffer, header)
    try:
        _scale_colour_key(image)
        if _load(image, target):
            return
        picture = _to_rgb(image)
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        raise InvalidImageError(f"the {image.format} file is damaged or cut short") from error
    if picture.size != size_of(target):
        raise InvalidImageError(
            f"the {image.format} file's header says {size_of(target)}, "
            f"but its pixels are {picture.width}x{picture.height}"
        )
    as_pillow(target).paste(picture)


def upright(buffer: memoryview, header: Header) -> Pixels:
    """A view of what `decode_into` wrote, as the picture is displayed."""
    pixels = np.flip(_as_stored(buffer, header), _MIRRORED_AXES[header.orientation])
    return pixels.swapaxes(0, 1) if header.orientation >= _FIRST_TRANSPOSED else pixels


def _as_stored(buffer: memoryview, header: Header) -> Pixels:
    width, height = header.size
    if header.orientation >= _FIRST_TRANSPOSED:
        width, height = height, width
    return np.frombuffer(buffer, np.uint8).reshape(height, width, BYTES_PER_PIXEL)


def _load(image: ImageFile.ImageFile, target: Pixels) -> bool:
    """Decode the image, into `target` if it can be. Returns whether that needs nothing more."""
    fits = image.mode in ("RGB", "RGBA") and image.size == size_of(target)
    # Pillow refuses a file without pixel data, but not if the image has memory already.
    has_pixel_data = bool(image.tile)
    if not (fits and has_pixel_data and image.format in _DECODE_IN_PLACE):
        image.load()
        return False
    # A PNG may end before its last row, and the buffer may still hold someone else's picture.
    target.fill(0)
    memory = as_pillow(target, image.mode).im
    image.im = memory
    image.load()
    if image.im is not memory:
        return False
    if image.mode == "RGBA":  # as most screenshots are, with nothing transparent in them
        return bool(target[..., 3].min() == _OPAQUE)
    return not image.has_transparency_data


def _scale_colour_key(image: ImageFile.ImageFile) -> None:
    """Pillow brings a PNG's samples to 8 bits, but not the colour that stands for transparent."""
    key = image.info.get("transparency")
    if image.format != "PNG" or not image.tile or key is None:
        return
    stored_as = str(image.tile[0].args)
    if stored_as == "RGB;16B":
        image.info["transparency"] = tuple(sample >> 8 for sample in key)
        return
    largest = {"L;2": 3, "L;4": 15}.get(stored_as)  # of a 2-bit or a 4-bit sample
    if largest and key <= largest:
        image.info["transparency"] = key * (255 // largest)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        image = _scale_16_bit_grey(image)
    if image.mode == "La":  # premultiplied, which Pillow converts to nothing else
        image = image.convert("LA")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _scale_16_bit_grey(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns nearly everything white.
    tags = getattr(image, "tag_v2", {})  # a TIFF may use fewer bits, or count from white
    bits, *_ = tags.get(ExifTags.Base.BitsPerSample, (16,))
    # A lookup table from each 16-bit sample to its 8-bit shade.
    brightness = np.minimum(np.arange(2**16) / (2**bits - 1), 1)
    shades = np.rint(brightness * 255).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        shades = 255 - shades
    transparent = image.info.get("transparency")
    if transparent is not None:
        shades[transparent] = 255
    return Image.fromarray(shades[np.asarray(image)])
