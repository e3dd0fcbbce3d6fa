"""Finds the video options under which videos take few enough rows, for a refusal to name."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mmstitch.models.families.video.base import VideoGeometry
from mmstitch.types.video import VideoInfo


def advice_to_fit(geometry: VideoGeometry, videos: Sequence[VideoInfo], rows: int) -> str:
    """A clause for an error message. It is empty if no option brings the videos within `rows`."""
    options = fitting_options(geometry, videos, rows)
    if not options:
        return ""
    values = ",".join(f"{name}={value}" for name, value in options.items())
    return f"; it would fit with {values} in --video-options, or in a request's mm_processor_kwargs"


def fitting_options(
    geometry: VideoGeometry, videos: Sequence[VideoInfo], rows: int
) -> dict[str, int]:
    """The most generous values that fit. The next option is lowered once one is at its least."""
    options: dict[str, int] = {}
    for name in geometry.budget_options:
        values = range(geometry.least(name), min(getattr(geometry, name), 2**62) + 1)
        rows_at = partial(_rows_with, replace(geometry, **options), videos, name)
        # Rounding keeps rows from rising strictly, but the search ends on a value that it tried.
        fitting = bisect_right(values, rows, key=rows_at)
        if fitting:
            return options | {name: values[fitting - 1]}
        options[name] = values[0]
    return {}


def _rows_with(geometry: VideoGeometry, videos: Sequence[VideoInfo], name: str, value: int) -> int:
    changed = replace(geometry, **{name: value})
    return sum(changed.layout(changed.plan(video)).embedding_count for video in videos)
