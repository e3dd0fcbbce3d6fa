"""From a file's bytes to upright 8-bit RGB. Only the encoder calls this."""

import numpy as np
from PIL import ExifTags, Image, ImageFile

from mmstitch.errors import InvalidImageError
from mmstitch.images.header import Header, open_image

_WHITE_IS_ZERO = 0
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(data: bytes, header: Header) -> Image.Image:
    """The first frame, with alpha over white and the size that `header` promised."""
    image = open_image(data)
    if image.mode in ("I", "F"):
        raise InvalidImageError(
            "its samples are signed, 32-bit or floating-point numbers, which have no one "
            "appearance; save it with 8 or 16 bits a channel"
        )
    try:
        _scale_colour_key(image)
        image.load()
        picture = _to_rgb(image)
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own ways to fail
        raise InvalidImageError(f"the {image.format} file is damaged or cut short") from error
    if header.orientation in _TURNS:
        picture = picture.transpose(_TURNS[header.orientation])
    if picture.size != header.size:
        raise InvalidImageError(
            f"the {image.format} file's header says {header.size}, "
            f"but its pixels are {picture.width}x{picture.height}"
        )
    return picture


def _scale_colour_key(image: ImageFile.ImageFile) -> None:
    """Pillow brings a PNG's samples to 8 bits, but not the colour that stands for transparent."""
    if image.format != "PNG" or not image.tile or (key := image.info.get("transparency")) is None:
        return
    stored_as = str(image.tile[0].args)
    if stored_as == "RGB;16B":
        image.info["transparency"] = tuple(sample >> 8 for sample in key)
    elif (largest := {"L;2": 3, "L;4": 15}.get(stored_as)) and key <= largest:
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
    (bits, *_), samples = tags.get(ExifTags.Base.BitsPerSample, (16,)), np.arange(2**16)
    shades = np.rint(np.minimum(samples / (2**bits - 1), 1) * 255).astype(np.uint8)
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        shades = 255 - shades
    if (transparent := image.info.get("transparency")) is not None:
        shades[transparent] = 255
    return Image.fromarray(shades[np.asarray(image)])
