"""Converts Pillow's modes to 8-bit RGB, with alpha over white."""

import numpy as np
import numpy.typing as npt
from PIL import ExifTags, Image, ImageFile

from mmstitch.errors import InvalidImageError
from mmstitch.media.image.pixels import Pixels, as_pillow

_WHITE_IS_ZERO = 0
_BAND_PIXELS = 2**20  # are converted at a time: blending a whole picture takes four copies of it


def require_displayable(image: Image.Image) -> None:
    if image.mode in ("I", "F") and not _is_16_bit_grey(image):
        raise InvalidImageError(
            "its samples are signed, 32-bit or floating-point numbers, which have no one "
            "appearance; save it with 8 or 16 bits a channel"
        )


def scale_colour_key(image: ImageFile.ImageFile) -> None:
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


def convert_into(target: Pixels, image: Image.Image) -> None:
    """Write a decoded image of any mode as RGB. It may lie in `target` itself."""
    canvas = as_pillow(target)
    if image.mode == "RGB" and not image.has_transparency_data:
        canvas.paste(image)
        return
    shades = _shades_of_16_bit_grey(image) if _is_16_bit_grey(image) else None
    ignores_alpha = _has_unused_alpha(image)
    band_rows = max(1, _BAND_PIXELS // image.width)
    for top in range(0, image.height, band_rows):
        bottom = min(top + band_rows, image.height)
        band = image.crop((0, top, image.width, bottom))
        if shades is not None:
            band = Image.fromarray(shades[np.asarray(band)])
        if ignores_alpha:
            band = band.convert("RGB")
        canvas.paste(_to_rgb(band), (0, top))


def _is_16_bit_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")


def _has_unused_alpha(image: Image.Image) -> bool:
    if image.mode != "RGBA":
        return False
    # Photoshop has blended the picture over white already, and the channel may be a selection.
    if image.format == "PSD":
        return True
    # Many programs write a fourth byte into a TGA and leave it at zero.
    return image.format == "TGA" and image.getbbox(alpha_only=True) is None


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
