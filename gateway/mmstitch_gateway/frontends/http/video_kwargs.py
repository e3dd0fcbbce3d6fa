"""A request's `media_io_kwargs`, which in vLLM go to the code that decodes and samples a video."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from mmstitch.errors import InvalidRequestError
from mmstitch.models.processor_kwargs import VIDEO_SECTION
from mmstitch_gateway.frontends.http.schema import CheckedObject, RefusedFields, unsupported
from mmstitch_gateway.json_object import JsonObject

FIELD = "media_io_kwargs.video"

NO_LIMIT = -1  # vLLM's value of `num_frames` for that
_SAMPLING_OPTIONS = ("fps", "min_frames", "max_frames", "num_frames")


class _ClosedObject(CheckedObject):
    """An object that refuses every field that it does not know, unless that is null or {}."""

    @model_validator(mode="after")
    def _refuse_unknown(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in self.refused and value not in (None, {}):
                raise unsupported(name)
        return self


class VideoKwargs(_ClosedObject):
    """`media_io_kwargs.video`: how to sample a file, and what a frame list is from."""

    refused: ClassVar[RefusedFields] = {"do_sample_frames": (False,)}

    # For a file, the rate to sample at. For a frame list, its source's rate.
    fps: float | None = Field(None, gt=0, allow_inf_nan=False)
    min_frames: int | None = None
    max_frames: int | None = None
    num_frames: int | None = None
    frames_indices: list[int] | None = Field(None, fail_fast=True)
    total_num_frames: int | None = None
    duration: float | None = None

    def require_no_source(self) -> None:
        """For a request that has videos, but no frame list."""
        for name in self.given("frames_indices", "total_num_frames", "duration"):
            raise InvalidRequestError(
                f"{FIELD}.{name}: it describes a data:video/jpeg frame list, and the request has "
                "none; a list that is named by its hash or uuid keeps the description it came with",
                f"{FIELD}.{name}",
            )

    def file_options(self, known: Collection[str]) -> JsonObject:
        """The video options that it sets for a file. The model's family, with `known`, judges them.

        A family that has no `num_frames` sets no such limit, so lifting that asks for nothing.
        """
        options = self.given(*_SAMPLING_OPTIONS)
        if self.num_frames == NO_LIMIT and "num_frames" not in known:
            del options["num_frames"]
        return options


class MediaIoKwargs(_ClosedObject):
    """`media_io_kwargs`, by medium. Images are always read in one way."""

    video: VideoKwargs | None = None


def refuse_sampling_options(processor_kwargs: JsonObject | None) -> None:
    """For a request whose videos are all frame lists, on which these would have no effect."""
    kwargs = processor_kwargs or {}
    section = kwargs.get(VIDEO_SECTION)
    places = [kwargs, section] if isinstance(section, dict) else [kwargs]
    for name in _SAMPLING_OPTIONS:
        if any(place.get(name) is not None for place in places):
            raise InvalidRequestError(
                f"mm_processor_kwargs: {name} cannot apply to a frame list, which is never "
                f"sampled; describe the list in {FIELD}",
                "mm_processor_kwargs",
            )


def with_video_options(
    processor_kwargs: JsonObject | None, options: Mapping[str, Any]
) -> JsonObject | None:
    """`mm_processor_kwargs`, with the options from `media_io_kwargs` in its section for videos."""
    kwargs = processor_kwargs or {}
    section = kwargs.get(VIDEO_SECTION) or {}
    if not options or not isinstance(section, dict):  # the core refuses such a section
        return processor_kwargs
    added = {}
    for name, value in options.items():
        others = [place[name] for place in (kwargs, section) if place.get(name) is not None]
        if any(other != value for other in others):
            field = f"{FIELD}.{name}"
            raise InvalidRequestError(f"{field}: mm_processor_kwargs gives it another value", field)
        if not others:
            added[name] = value
    return kwargs | {VIDEO_SECTION: section | added}
