"""Gives square pixels to a fax or a scan that has one resolution across and another down.

Many programs write resolutions that mean nothing, so only a pair that a scanner could have counts.
"""

from PIL import Image

from mmstitch.types.layout import Size

_LEAST_DPI, _MOST_DPI = 50, 9600
# A fine fax, at 204x196, is left alone. The most unequal one has 408x98.
_LEAST_RATIO, _MOST_RATIO = 1.2, 4.2
# Programs fill these in when they know nothing. Only a black-and-white page is taken to mean them.
_SCREEN_DPI = (72, 96)


def pixel_aspect(image: Image.Image) -> float:
    """A stored pixel's height over its width."""
    try:
        # "resolution" is that of a TIFF which names no unit.
        across, down = map(float, image.info.get("dpi") or image.info.get("resolution") or (0, 0))
    except (TypeError, ValueError):
        return 1
    if not all(_LEAST_DPI <= dpi <= _MOST_DPI for dpi in (across, down)):
        return 1
    if image.mode != "1" and (round(across) in _SCREEN_DPI or round(down) in _SCREEN_DPI):
        return 1
    ratio = max(across, down) / min(across, down)
    return across / down if _LEAST_RATIO <= ratio <= _MOST_RATIO else 1


def with_square_pixels(stored: Size, image: Image.Image) -> Size:
    """The side with the lower resolution grows, so that no detail is lost."""
    aspect = pixel_aspect(image)
    if aspect >= 1:
        return Size(stored.width, round(stored.height * aspect))
    return Size(round(stored.width / aspect), stored.height)
