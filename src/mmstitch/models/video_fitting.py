"""Finds the video options under which videos take few enough tokens, for a refusal to name."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mmstitch.models.families.video.base import VideoGeometry
from mmstitch.types.layout import Text, Token
from mmstitch.types.video import VideoInfo, VideoLayout

# The advice leaves this many tokens for the answer, or this share of a small context.
_ANSWER_TOKENS = 512
_ANSWER_SHARE = 0.125


def room_for_prompt(context_length: int) -> int:
    return context_length - min(_ANSWER_TOKENS, math.ceil(_ANSWER_SHARE * context_length))


def advice_before_tokenizing(geometry: VideoGeometry, layout: VideoLayout, tokens: int) -> str:
    """`advice_to_fit` for one video. Its text counts as a token a character, which is the most."""
    text = sum(len(part.text) for part in layout.parts if isinstance(part, Text))
    text += sum(isinstance(part, Token) for part in layout.parts)
    return advice_to_fit(geometry, [layout.plan.video], tokens, math.ceil(text / layout.pieces))


def advice_to_fit(
    geometry: VideoGeometry, videos: Sequence[VideoInfo], tokens: int, text_per_piece: int = 0
) -> str:
    """A clause for an error message. It is empty if no option brings the videos within `tokens`.

    A video takes a token for each row, and `text_per_piece` more for each frame or pair.
    """
    options = fitting_options(geometry, videos, tokens, text_per_piece)
    if not options:
        return ""
    values = ",".join(f"{name}={value}" for name, value in options.items())
    return f"; it would fit with {values} in --video-options, or in a request's mm_processor_kwargs"


def fitting_options(
    geometry: VideoGeometry, videos: Sequence[VideoInfo], tokens: int, text_per_piece: int = 0
) -> dict[str, int]:
    """The most generous values that fit. The next option is lowered once one is at its least."""
    options: dict[str, int] = {}

    def tokens_with(name: str, value: int) -> int:
        changed = replace(geometry, **options, **{name: value})
        layouts = [changed.layout(changed.plan(video)) for video in videos]
        return sum(layout.embedding_count + text_per_piece * layout.pieces for layout in layouts)

    for name in geometry.budget_options:
        values = range(geometry.least(name), min(getattr(geometry, name), 2**62) + 1)
        # Rounding keeps the count from rising strictly, but the search ends on a value it tried.
        fitting = bisect_right(values, tokens, key=partial(tokens_with, name))
        if fitting:
            return options | {name: values[fitting - 1]}
        options[name] = values[0]
    return {}
