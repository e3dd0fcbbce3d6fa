"""Reads a request's `mm_processor_kwargs`: options as clients give them to transformers."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mmstitch.errors import InvalidRequestError

ProcessorKwargs = Mapping[str, Any]  # as JSON values, by our names or those of transformers

# An option in a section is for that medium. One beside the sections is for both.
IMAGE_SECTION = "images_kwargs"
VIDEO_SECTION = "videos_kwargs"

_MAX_NAME_CHARACTERS = 80


def options_in(
    kwargs: ProcessorKwargs,
    section: str,
    names: Collection[str],
    aliases: Mapping[str, str],
    ignored: Collection[str] = (),
) -> dict[str, str]:
    """One medium's options by our `names`, with values as a flag takes them.

    An unknown name is kept, for the caller to refuse. `ignored` has the paths that are the other
    medium's when they stand beside the sections.
    """
    shared = {
        name: value
        for name, value in kwargs.items()
        if name not in (IMAGE_SECTION, VIDEO_SECTION) or not isinstance(value, Mapping)
    }
    own = kwargs.get(section)
    paths = [(path, value) for path, value in _flatten(shared) if path not in ignored]
    paths += _flatten(own if isinstance(own, Mapping) else {})
    options: dict[str, str] = {}
    for path, value in paths:
        name = aliases.get(path, path)[:_MAX_NAME_CHARACTERS]
        text = as_text(value)
        if options.setdefault(name, text) != text:
            noun = "image" if section == IMAGE_SECTION else "video"
            raise InvalidRequestError(f"the {noun} option {name!r} is given two values")
        if len(options) > len(names):
            break  # one of them is unknown, and there may be thousands more
    return options


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _flatten(kwargs: ProcessorKwargs) -> Iterator[tuple[str, Any]]:
    """Each value by its dotted path, such as `size.longest_edge`. A null sets nothing."""
    for name, value in kwargs.items():
        inner = value.items() if isinstance(value, Mapping) else [("", value)]
        for key, leaf in inner:
            if leaf is not None:
                yield f"{name}.{key}" if key else name, leaf
