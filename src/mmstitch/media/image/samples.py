"""Decodes into an array the pictures for which Pillow will not do.

It has no reader for JPEG XL, drops the lower bits of HDR pictures, and reads deep PNM files
a pixel at a time in Python.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import pi_heif

from mmstitch.media.image.codecs import codec
from mmstitch.media.image.colour import LINEAR, ColourCodes
from mmstitch.media.image.containers import heif, jxl, png
from mmstitch.media.image.file import OpenFile
from mmstitch.media.image.pixels import Pixels
from mmstitch.media.image.tone_mapping import Codes, ToneMapper, to_srgb

DECODER_THREADS = 4  # each thread's stack counts against a worker's limit on memory

_BAND_PIXELS = 2**15  # are converted at a time, which keeps the arithmetic in the CPU's cache
_OVERVIEW_SIDE = 512
_LARGEST_16_BIT = 2**16 - 1


@dataclass(frozen=True)
class Samples:
    """A decoded picture at its file's own depth."""

    array: npt.NDArray[Any]  # (height, width, channels): grey or RGB, then any alpha
    largest_code: int  # 1 for floating point
    colour: ColourCodes | None = None  # None is sRGB
    is_premultiplied: bool = False


def read_samples(file: OpenFile) -> Samples | None:
    """None for a picture that Pillow is to decode."""
    match file.image.format:
        case "JXL":
            return _jxl(file)
        case "PNG":
            return _hdr_png(file.data)
        case "AVIF":
            return _hdr_avif(file.data)
        case "HEIF":
            return _hdr_heic(file)
        case "PPM":
            return _deep_pnm(file)
    return None


def write_samples(target: Pixels, samples: Samples) -> None:
    """Write them as 8-bit sRGB, with alpha over white."""
    height, width, channels = samples.array.shape
    colour = samples.colour
    is_hdr = colour is not None and colour.is_hdr
    is_linear = colour is not None and colour.transfer == LINEAR
    if samples.largest_code == 255 and channels in (1, 3) and not (is_hdr or is_linear):
        for channel in range(3):  # far faster than all three at once
            target[..., channel] = samples.array[..., channel % channels]
        return
    tone_map = _tone_mapper(samples) if is_hdr else None
    band_rows = max(1, _BAND_PIXELS // width)
    for top in range(0, height, band_rows):
        rgb, alpha = _planes(samples.array[top : top + band_rows], samples)
        if tone_map:
            shades = tone_map(_as_codes(rgb, samples)).astype(np.float32)
        elif is_linear:
            shades = to_srgb(_as_fractions(rgb, samples)).astype(np.float32)
        else:
            shades = 255 * _as_fractions(rgb, samples)
        if alpha is not None:
            shades = 255 - (255 - shades) * _as_fractions(alpha, samples)
        for channel, plane in enumerate(np.rint(shades)):
            target[top : top + band_rows, :, channel] = plane.reshape(-1, width)


def _tone_mapper(samples: Samples) -> ToneMapper:
    assert samples.colour is not None
    down, across = (1 + side // _OVERVIEW_SIDE for side in samples.array.shape[:2])
    rgb, alpha = _planes(samples.array[::down, ::across], samples)
    if alpha is not None:
        rgb = rgb * (alpha > 0)  # what is not seen sets no peak
    return ToneMapper(samples.colour, _largest_integer(samples), _as_codes(rgb, samples))


def _planes(
    part: npt.NDArray[Any], samples: Samples
) -> tuple[npt.NDArray[Any], npt.NDArray[Any] | None]:
    """(height, width, channels) -> RGB as (3, pixels), and alpha as (pixels,)."""
    planes = part.reshape(-1, part.shape[2]).T
    rgb = planes[[0, 1, 2] if len(planes) >= 3 else [0, 0, 0]]
    alpha = planes[-1] if len(planes) in (2, 4) else None
    if alpha is not None and samples.is_premultiplied:
        rgb = rgb / np.maximum(_as_fractions(alpha, samples), 1 / _LARGEST_16_BIT)
    return rgb, alpha


def _as_fractions(planes: npt.NDArray[Any], samples: Samples) -> npt.NDArray[np.float32]:
    fractions = planes.astype(np.float32) / samples.largest_code
    return np.fmin(np.fmax(fractions, 0), 1)  # unlike clip, these turn NaN into a number


def _as_codes(planes: npt.NDArray[Any], samples: Samples) -> Codes:
    if planes.dtype.kind != "f":
        return planes
    return np.rint(_as_fractions(planes, samples) * _largest_integer(samples)).astype(np.uint16)


def _largest_integer(samples: Samples) -> int:
    """The tone mapper looks integers up, so floating-point samples become 16-bit ones."""
    return _LARGEST_16_BIT if samples.array.dtype.kind == "f" else samples.largest_code


def _jxl(file: OpenFile) -> Samples:
    assert isinstance(file.image, jxl.JxlImageFile)
    info = file.image.jxl
    array = codec("imagecodecs").jpegxl_decode(
        jxl.codestream(file.data), index=0, keeporientation=True, numthreads=DECODER_THREADS
    )
    array = np.atleast_3d(array)
    if array.shape[:2] != (info.size.height, info.size.width):  # extra channels come as planes
        array = np.moveaxis(array, 0, -1)
    channels = list(range(1 if info.is_grey else 3))
    if info.alpha_index is not None:
        channels.append(len(channels) + info.alpha_index)
    if len(channels) != array.shape[2]:
        array = array[..., channels]
    largest_code = 1 if array.dtype.kind == "f" else 2**info.bit_depth - 1
    return Samples(array, largest_code, info.colour, info.is_premultiplied)


def _hdr_png(data: bytes) -> Samples | None:
    colour = png.colour_codes(data)
    if not (colour and colour.is_hdr):
        return None
    array = codec("imagecodecs").png_decode(data)
    return Samples(np.atleast_3d(array), np.iinfo(array.dtype).max, colour)


def _hdr_avif(data: bytes) -> Samples | None:
    colour = heif.colour_codes(data)
    if not (colour and colour.is_hdr):
        return None
    array = codec("imagecodecs").avif_decode(data, index=0, numthreads=DECODER_THREADS)
    return Samples(np.atleast_3d(array), 2 ** heif.av1_bit_depth(data) - 1, colour)


def _hdr_heic(file: OpenFile) -> Samples | None:
    colour = heif.colour_codes(file.data)
    if not (colour and colour.is_hdr):
        return None
    picture = pi_heif.open_heif(file.data, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    array = np.atleast_3d(np.array(picture))  # a view would outlive libheif's memory
    largest_code = 2 ** picture.info["bit_depth"] - 1
    return Samples(array, largest_code, colour, picture.premultiplied_alpha)


def _deep_pnm(file: OpenFile) -> Samples | None:
    """A binary file whose samples do not go up to 255."""
    image = file.image
    (tile,) = image.tile
    if tile.codec_name != "ppm":
        return None
    assert isinstance(tile.args, tuple)
    _, largest_code = tile.args
    shape = (image.height, image.width, len(image.getbands()))
    dtype = ">u2" if largest_code > 255 else "u1"
    return Samples(np.ndarray(shape, dtype, file.data, tile.offset), largest_code)
