"""Makes a copy of an image that costs what it costs, and that no cache has seen.

Changing the file's bytes would do for vLLM. But the encoder also caches tiles by their pixels, so
every pixel must change: the copy is faintly tinted, at random. Its size, format and detail stay.
"""

import io
import random
import warnings
from typing import Any

import pybase64
from PIL import Image, JpegImagePlugin

from mmstitch.errors import InvalidImageError

_KEPT_MODES = ("L", "RGB", "RGBA")
_KEPT_FORMATS = {"JPEG": "JPEG", "MPO": "JPEG", "WEBP": "WEBP"}  # any other becomes a PNG
_MAX_TINT = 32  # of 255


def unseen_copy(file: bytes) -> str:
    """A data URL. Raises InvalidImageError if Pillow cannot read the file."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(file)) as original:
            file_format = _KEPT_FORMATS.get(original.format or "", "PNG")
            copy = io.BytesIO()
            _tinted(original).save(copy, file_format, **_save_options(original))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise InvalidImageError("an image of it cannot be copied") from None
    encoded = pybase64.b64encode_as_string(copy.getvalue())
    return f"data:image/{file_format.lower()};base64,{encoded}"


def _tinted(image: Image.Image) -> Image.Image:
    """Each colour's range shrinks a little at both ends, so that white and black change too."""
    if image.mode not in _KEPT_MODES:
        image = image.convert("RGB")
    table: list[int] = []
    for band in image.getbands():
        if band == "A":
            table += range(256)
            continue
        black = random.uniform(1, _MAX_TINT)
        white = 255 - random.uniform(1, _MAX_TINT)
        table += (round(black + (white - black) * level / 255) for level in range(256))
    return image.point(table)


def _save_options(original: Image.Image) -> dict[str, Any]:
    options: dict[str, Any] = {"exif": original.info.get("exif", b"")}  # it has the orientation
    if isinstance(original, JpegImagePlugin.JpegImageFile):
        options["qtables"] = original.quantization
        options["subsampling"] = JpegImagePlugin.get_sampling(original)
        options["progressive"] = bool(original.info.get("progressive"))
    return options
