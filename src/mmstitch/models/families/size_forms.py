"""The forms in which an image processor's config gives a `size`.

A form that a family cannot follow is refused. Read as "no size", it would take the default.
"""

from typing import Annotated, Any

from pydantic import PlainValidator

from mmstitch.types.layout import Size


def _length(value: Any, name: str) -> int:
    if not isinstance(value, int | float) or value < 1 or value % 1:
        raise ValueError(f"{name} must be a whole number of pixels, not {value!r}")
    return int(value)


def _height_and_width(size: Any) -> Size:
    """A number is a square's side, and a list is [height, width]."""
    match size:
        case int():
            return Size(_length(size, "it"), size)
        case [height, width] | {"height": height, "width": width}:
            return Size(_length(width, "width"), _length(height, "height"))
    raise ValueError(f"it must give a height and a width, not {size!r}")


def _has_longest_edge(size: Any) -> bool:
    return isinstance(size, dict) and size.get("longest_edge") is not None


def _longest_edge(size: Any) -> int:
    if not _has_longest_edge(size):
        raise ValueError(f"it must give a longest_edge, not {size!r}")
    return _length(size["longest_edge"], "longest_edge")


def _bounding_square(size: Any) -> int:
    if _has_longest_edge(size):
        return _longest_edge(size)
    match size:
        case int() | [_, _] | {"height": _, "width": _}:
            width, height = _height_and_width(size)
            if width == height:
                return width
    raise ValueError(f"it must give a longest_edge or a square, not {size!r}")


def _sides(size: Any) -> frozenset[int]:
    if isinstance(size, dict):
        return frozenset(_length(side, name) for name, side in size.items() if side is not None)
    return frozenset(_height_and_width(size))


# The size that an image is resized to.
ExactSize = Annotated[Size, PlainValidator(_height_and_width)]
# The length that an image's long side is resized to.
LongestEdge = Annotated[int, PlainValidator(_longest_edge)]
# The side of a square that an image is shrunk to fit in.
BoundingSquare = Annotated[int, PlainValidator(_bounding_square)]
# Every length that it gives, for a family in which all must be the tile's.
Sides = Annotated[frozenset[int], PlainValidator(_sides)]
