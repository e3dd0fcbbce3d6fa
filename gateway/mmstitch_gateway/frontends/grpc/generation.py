"""The core's events as those of the Generate call: text deltas, and then one summary."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from mmstitch.errors import BackendError
from mmstitch.types.results import FinishReason, Summary, TextDelta
from mmstitch_gateway.core.gateway import GenerationEvent, GenerationReport


async def deltas_and_summary(
    events: AsyncGenerator[GenerationEvent],
) -> AsyncGenerator[TextDelta | Summary]:
    """Convert a stream that has one choice. Closing the result closes `events`."""
    completion_tokens = 0
    finish_reason = None
    async with aclosing(events):
        async for event in events:
            if isinstance(event, GenerationReport):
                assert finish_reason is not None  # the core has checked that
                yield Summary(
                    finish_reason=finish_reason,
                    prompt_tokens=event.prompt_tokens,
                    completion_tokens=completion_tokens,
                    images=event.images,
                    videos=event.videos,
                    timings_ms=event.timings_ms,
                )
                continue
            for choice in event.choices:
                token_ids = choice.token_ids or []
                completion_tokens += len(token_ids)
                if token_ids or choice.text is not None:
                    yield TextDelta(choice.text or "", token_ids)
                if choice.finish_reason:
                    finish_reason = _finish_reason(choice.finish_reason)


def _finish_reason(reason: str) -> FinishReason:
    """Any other reason, such as vLLM's "abort", means that the answer is not whole."""
    if reason not in (FinishReason.STOP, FinishReason.LENGTH):
        raise BackendError(f"the backend ended the answer with {reason!r}")
    return FinishReason(reason)
