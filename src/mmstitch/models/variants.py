"""A model's geometry under the image options that one request sets.

The tower is the same under any options, so a variant is only arithmetic, and costs nothing to make.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mmstitch.errors import InvalidRequestError, LimitExceededError, SetupError
from mmstitch.models.families.base import Family, Geometry, resolve_options
from mmstitch.types.layout import Layout, Size

ImageOptions = Mapping[str, str]  # by the family's names, with values as --image-options takes them
ProcessorKwargs = Mapping[str, Any]  # as JSON values, by our names or those of transformers

_MAX_PIECES = 65  # 8 by 8 tiles and the whole view, unless the fleet's own options give more
_MAX_VALUE_CHARACTERS = 20  # a longer number could overflow the geometry's floats
_MAX_NAME_CHARACTERS = 80
_IMAGE_SECTION = "images_kwargs"  # transformers takes an image option inside it, or beside it


@dataclass(frozen=True)
class Variant:
    """The geometry under one choice of image options, held within what the fleet was sized for."""

    overrides: ImageOptions  # those that differ from the fleet's
    geometry: Geometry
    fleet_worst_case: Layout

    def layout(self, size: Size) -> Layout:
        """Raises InvalidImageError as the geometry does, and LimitExceededError for a costly one.

        A GPU is tried at start-up with the fleet's largest piece, so no piece may be larger.
        More pieces take more batches, and count against the load limits like any others.
        """
        layout = self.geometry.layout(size)
        if not self.overrides:
            return layout
        worst = self.fleet_worst_case
        self._check("patches in one piece", _piece_patches(layout), _piece_patches(worst))
        self._check("pieces", layout.pieces, max(worst.pieces, _MAX_PIECES))
        return layout

    def _check(self, unit: str, amount: int, limit: int) -> None:
        if amount > limit:
            raise LimitExceededError(
                f"with the request's {', '.join(self.overrides)} it has {amount} {unit}, over the "
                f"limit of {limit}; the services' own --image-options can raise that"
            )


class Variants:
    """Makes the variants of one family. Thread-safe."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self.fleet = Variant({}, family.geometry, family.geometry.worst_layout())

    def of(self, options: ImageOptions) -> Variant:
        """The fleet's options, with these in their place. Raises InvalidRequestError by name."""
        if not options:
            return self.fleet
        fleet_options = self._family.image_options
        fleet_values = fleet_options.model_dump()
        for name, value in options.items():
            if len(value) > _MAX_VALUE_CHARACTERS and name in fleet_values:
                raise InvalidRequestError(f"image option: {name}: its value is too long")
        try:
            values = resolve_options(type(fleet_options), options, **fleet_values).model_dump()
        except SetupError as error:
            raise InvalidRequestError(error) from None
        changed = {name: value for name, value in values.items() if value != fleet_values[name]}
        return replace(
            self.fleet,
            overrides={name: _as_text(value) for name, value in changed.items()},
            geometry=replace(self._family.geometry, **changed),
        )

    def of_processor_kwargs(self, kwargs: ProcessorKwargs) -> Variant:
        """`of`, for options as a client gives them."""
        options: dict[str, str] = {}
        for path, value in _flatten(kwargs):
            name = self._family.option_aliases.get(path, path)[:_MAX_NAME_CHARACTERS]
            text = _as_text(value)
            if options.setdefault(name, text) != text:
                raise InvalidRequestError(f"the image option {name!r} is given two values")
            if len(options) > len(type(self._family.image_options).model_fields):
                break  # one of them is unknown, and there may be thousands more
        return self.of(options)


def _flatten(kwargs: ProcessorKwargs) -> Iterator[tuple[str, Any]]:
    """Each value by its dotted path, such as `size.longest_edge`. A null sets nothing."""
    items = list(kwargs.items())
    if isinstance(section := kwargs.get(_IMAGE_SECTION), Mapping):
        items.remove((_IMAGE_SECTION, section))
        items += section.items()
    for name, value in items:
        inner = value.items() if isinstance(value, Mapping) else [("", value)]
        for key, leaf in inner:
            if leaf is not None:
                yield f"{name}.{key}" if key else name, leaf


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _piece_patches(layout: Layout) -> int:
    return layout.patches // layout.pieces  # an image's pieces are all of one size
