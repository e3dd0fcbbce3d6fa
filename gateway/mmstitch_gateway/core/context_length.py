"""Refuses a prompt that does not fit the model's context, and says what would make a video fit."""

import asyncio
import math

from mmstitch.errors import ContextLengthError, InvalidRequestError
from mmstitch.models.video_fitting import advice_before_tokenizing, advice_to_fit, room_for_prompt
from mmstitch.models.video_variants import VideoVariant
from mmstitch.types.results import TokenizedPrompt
from mmstitch.types.video import VideoInfo


async def check_length(
    prompt: TokenizedPrompt, context_length: int, videos: VideoVariant | None
) -> None:
    length = len(prompt.token_ids)
    if length == 0:
        raise InvalidRequestError("the prompt is empty")
    if length < context_length:
        return
    media = "images"
    advice = ""
    if prompt.videos and videos:
        media = "images and videos" if prompt.images else "videos"
        advice = await asyncio.to_thread(_advice, prompt, context_length, videos)
    raise ContextLengthError(
        f"the prompt is {length} tokens with its {media} expanded, which leaves no room "
        f"in the model's context of {context_length}{advice}"
    )


def check_rows(video: VideoInfo, context_length: int, variant: VideoVariant) -> None:
    """Refuse a video that no prompt has room for. It blocks."""
    layout = variant.layout(video)
    if layout.embedding_count < context_length:
        return
    advice = advice_before_tokenizing(variant.geometry, layout, room_for_prompt(context_length))
    raise ContextLengthError(
        f"it has {layout.embedding_count} rows, which leaves no room "
        f"in the model's context of {context_length}{advice}"
    )


def _advice(prompt: TokenizedPrompt, context_length: int, variant: VideoVariant) -> str:
    shown = []  # a video counts once for each of its places
    video_tokens = 0
    text_per_piece = 0
    for video in prompt.videos:
        assert video.plan is not None
        for placement in video.placements:
            shown.append(video.plan.video)
            video_tokens += placement.length
            text = placement.length - video.embedding_count
            text_per_piece = max(text_per_piece, math.ceil(text / len(video.plan.pieces)))
    other_tokens = len(prompt.token_ids) - video_tokens
    room = room_for_prompt(context_length) - other_tokens
    return advice_to_fit(variant.geometry, shown, room, text_per_piece)
