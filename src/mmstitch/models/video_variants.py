"""A model's video geometry under the video options of a service, or of one request."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

from mmstitch.errors import InvalidRequestError, SetupError
from mmstitch.models.checkpoint import Checkpoint
from mmstitch.models.families.video import load_video_family
from mmstitch.models.families.video.base import VideoGeometry
from mmstitch.models.processor_kwargs import VIDEO_SECTION, ProcessorKwargs, options_in
from mmstitch.types.video import VideoInfo, VideoLayout

logger = logging.getLogger(__name__)

VideoOptions = Mapping[str, str]  # by the family's names, with values as --video-options takes them

_RECENT_VARIANTS = 256
_RECENT_LAYOUTS = 64
_MAX_VALUE_CHARACTERS = 25  # any float fits; a longer number could overflow the geometry's floats


@dataclass(frozen=True)
class VideoVariant:
    """The video geometry under one choice of video options."""

    geometry: VideoGeometry

    @cached_property
    def options(self) -> VideoOptions:
        """Every option's value, so that a peer which is sent them needs none of its own."""
        return {name: json.dumps(value) for name, value in self.geometry.option_values().items()}

    def layout(self, video: VideoInfo) -> VideoLayout:
        """Raises InvalidVideoError for a length or size that the model cannot process."""
        return _layout(self.geometry, video)


@lru_cache(_RECENT_LAYOUTS)
def _layout(geometry: VideoGeometry, video: VideoInfo) -> VideoLayout:
    """One request asks several times, and a plan of many frames takes milliseconds."""
    plan = geometry.plan(video)
    assert video.listed_frames in ((), plan.frames), "a family must take a frame list whole"
    return geometry.layout(plan)


class VideoVariants:
    """Makes the video variants of one model, which may take no video at all. Thread-safe."""

    def __init__(self, checkpoint: Checkpoint, own_options: VideoOptions) -> None:
        """`own_options` are the service's --video-options. Only these can raise SetupError."""
        self._checkpoint = checkpoint
        self._own_options = own_options
        self._load_once = lru_cache(_RECENT_VARIANTS)(self._load)
        self._refusal: str | None = None
        try:
            self._load_once(frozenset())
        except InvalidRequestError as error:
            if own_options:
                raise SetupError(f"--video-options: {error}") from None
            self._refusal = str(error)
        except SetupError as error:
            if own_options:
                raise
            self._refusal = f"this checkpoint's video settings cannot be used: {error}"
            logger.warning("serving images only, because %s", self._refusal)

    @property
    def takes_video(self) -> bool:
        return self._refusal is None

    @property
    def option_paths(self) -> tuple[str, ...]:
        """Every name that a client may give a video option."""
        if self._refusal:
            return ()
        geometry = self.of({}).geometry
        return (*geometry.option_names, *geometry.option_aliases)

    def of_processor_kwargs(self, kwargs: ProcessorKwargs) -> VideoVariant:
        """`of`, for options as a client gives them."""
        geometry = self.of({}).geometry
        names = geometry.option_names
        return self.of(options_in(kwargs, VIDEO_SECTION, names, geometry.option_aliases))

    def of(self, options: VideoOptions) -> VideoVariant:
        """The service's options, with these in their place. Raises InvalidRequestError by name."""
        if self._refusal:
            raise InvalidRequestError(self._refusal)
        for name, value in options.items():
            if len(value) > _MAX_VALUE_CHARACTERS:
                raise InvalidRequestError(f"video option: {name[:80]}: its value is too long")
        try:
            return self._load_once(frozenset(options.items()))
        except SetupError as error:
            raise InvalidRequestError(error) from None

    def _load(self, options: frozenset[tuple[str, str]]) -> VideoVariant:
        family = load_video_family(self._checkpoint, {**self._own_options, **dict(options)})
        return VideoVariant(family.geometry)
