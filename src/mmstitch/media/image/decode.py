"""From a file's bytes to 8-bit RGB. Only the encoder's media workers decode.

The decoder writes into a buffer that its caller provides, and the pixels stay as the file stores
them. So the buffer and the file's Header are all that has to pass from one process to another.
"""

import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image, ImageFile

from mmstitch.errors import InvalidImageError
from mmstitch.media.image.header import Header, open_image
from mmstitch.media.image.pixels import BYTES_PER_PIXEL, Pixels, as_pillow, size_of

_WHITE_IS_ZERO = 0
_OPAQUE = 255
# Pillow's readers for these fill the memory that the image already has.
_DECODE_IN_PLACE = ("JPEG", "MPO", "PNG")
# By EXIF orientation: the axes of the stored pixels to mirror. From 5 on, a transpose follows.
_MIRRORED_AXES = {1: (), 2: (1,), 3: (0, 1), 4: (0,), 5: (), 6: (0,), 7: (0, 1), 8: (1,)}
_FIRST_TRANSPOSED = 5
_BAND_PIXELS = 2**20  # are converted at a time: blending a whole picture takes four copies of it
# How Pillow's decoders, and libtiff's, report that an allocation failed.
_OUT_OF_MEMORY = ("out of memory", "decoder error -9")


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
        if image.size != size_of(target):
            raise InvalidImageError(
                f"the {image.format} file's header says {size_of(target)}, "
                f"but its pixels are {image.width}x{image.height}"
            )
        _convert_into(target, image)
    except (MemoryError, InvalidImageError):
        raise
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        if any(sign in str(error).lower() for sign in _OUT_OF_MEMORY):
            raise MemoryError from error
        raise InvalidImageError(f"the {image.format} file is damaged or cut short") from error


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


def _convert_into(target: Pixels, image: Image.Image) -> None:
    """Write a decoded image of any mode as RGB. It may lie in `target` itself."""
    canvas = as_pillow(target)
    if image.mode == "RGB" and not image.has_transparency_data:
        canvas.paste(image)
        return
    shades = _shades_of_16_bit_grey(image) if image.mode.startswith("I;16") else None
    band_rows = max(1, _BAND_PIXELS // image.width)
    for top in range(0, image.height, band_rows):
        bottom = min(top + band_rows, image.height)
        band = image.crop((0, top, image.width, bottom))
        if shades is not None:
            band = Image.fromarray(shades[np.asarray(band)])
        canvas.paste(_to_rgb(band), (0, top))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "La":  # premultiplied, which Pillow converts to nothing else
        image = image.convert("LA")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _shades_of_16_bit_grey(image: Image.Image) -> npt.NDArray[np.uint8]:
    """A lookup table from each 16-bit sample to its 8-bit shade.

    Pillow's own conversion clips at 255, which turns nearly everything white.
    """
    tags = getattr(image, "tag_v2", {})  # a TIFF may use fewer bits, or count from white
    bits, *_ = tags.get(ExifTags.Base.BitsPerSample, (16,))
    brightness = np.minimum(np.arange(2**16) / (2**bits - 1), 1)
    shades: npt.NDArray[np.uint8] = np.rint(brightness * 255).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        shades = 255 - shades
    transparent = image.info.get("transparency")
    if transparent is not None:
        shades[transparent] = 255
    return shades
