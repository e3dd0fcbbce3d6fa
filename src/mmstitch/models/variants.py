"""A model's geometry under the image options that one request sets.

The tower is the same under any options, so a variant is only arithmetic, and costs nothing to make.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from mmstitch.errors import InvalidRequestError, LimitExceededError, SetupError
from mmstitch.models.families.base import Family, Geometry, resolve_options
from mmstitch.models.processor_kwargs import IMAGE_SECTION, ProcessorKwargs, as_text, options_in
from mmstitch.types.layout import Layout, Size
from mmstitch.types.video import VideoLayout

ImageOptions = Mapping[str, str]  # by the family's names, with values as --image-options takes them

_MAX_PIECES = 65  # 8 by 8 tiles and the whole view, unless the fleet's own options give more
_MAX_VALUE_CHARACTERS = 20  # a longer number could overflow the geometry's floats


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
        self._check("patches in one piece", piece_patches(layout), piece_patches(worst))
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
            overrides={name: as_text(value) for name, value in changed.items()},
            geometry=replace(self._family.geometry, **changed),
        )

    def of_processor_kwargs(
        self, kwargs: ProcessorKwargs, video_names: Collection[str] = ()
    ) -> Variant:
        """`of`, for options as a client gives them. Those that only videos have are passed over."""
        names = type(self._family.image_options).model_fields
        aliases = self._family.option_aliases
        for_videos = {name for name in video_names if aliases.get(name, name) not in names}
        return self.of(options_in(kwargs, IMAGE_SECTION, names, aliases, for_videos))


def piece_patches(layout: Layout | VideoLayout) -> int:
    return layout.patches // layout.pieces  # the pieces are all of one size
