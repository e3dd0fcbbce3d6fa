"""What the two resizers share."""

from collections.abc import Callable

from PIL.Image import Resampling

from mmstitch.media.image.pixels import MemoryOrder, Pixels
from mmstitch.types.layout import Size

# Gives new pixels of that size, or the same pixels if they have it already. Thread-safe.
Resize = Callable[[Pixels, Size, Resampling], Pixels]


def passes(stored: MemoryOrder, size: Size) -> list[tuple[int, int]]:
    """For each of the two passes in order: the axis of the stored pixels, and its new length.

    Values are rounded to 8 bits between the passes, so their order shows in the result. This is
    Pillow 13's rule. Earlier versions nearly always resize the width first.
    """
    vertical, horizontal = (1, 0) if stored.is_transposed else (0, 1)
    lost_height = stored.pixels.shape[vertical] - size.height
    lost_width = stored.pixels.shape[horizontal] - size.width
    if lost_height > max(0, 2 * lost_width):
        return [(vertical, size.height), (horizontal, size.width)]
    return [(horizontal, size.width), (vertical, size.height)]
