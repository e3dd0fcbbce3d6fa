"""The decoders that come with the `encoder` extra. No header needs them."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal

from mmstitch.errors import InvalidImageError


def codec(name: Literal["imagecodecs", "simplejpeg"]) -> Any:
    """The module, imported on first use."""
    if find_spec(name) is None:
        raise InvalidImageError(f"decoding it needs {name}: install mmstitch[encoder]")
    return import_module(name)
