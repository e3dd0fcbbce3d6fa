"""The local model's text as the steps of a backend."""

from collections.abc import AsyncIterator

from mmstitch.types.results import FinishReason, TextDelta
from mmstitch_gateway.backends.events import ChoiceDelta, GenerationStep, TokenUsage


async def streamed_steps(
    deltas: AsyncIterator[TextDelta | FinishReason], prompt_tokens: int
) -> AsyncIterator[GenerationStep]:
    """A step for each delta, one for the finish reason, and one for the usage."""
    completion_tokens = 0
    async for delta in deltas:
        if isinstance(delta, FinishReason):
            choice = ChoiceDelta(finish_reason=delta)
        else:
            completion_tokens += len(delta.token_ids)
            choice = ChoiceDelta(text=delta.text or None, token_ids=delta.token_ids)
        yield GenerationStep(choices=[choice])
    yield GenerationStep(usage=_usage(prompt_tokens, completion_tokens))


async def whole_step(
    deltas: AsyncIterator[TextDelta | FinishReason], prompt_tokens: int
) -> GenerationStep:
    """One step with the whole answer."""
    texts = []
    token_ids: list[int] = []
    finish_reason = None
    async for delta in deltas:
        if isinstance(delta, FinishReason):
            finish_reason = delta
        else:
            texts.append(delta.text)
            token_ids += delta.token_ids
    choice = ChoiceDelta(text="".join(texts), token_ids=token_ids, finish_reason=finish_reason)
    return GenerationStep(choices=[choice], usage=_usage(prompt_tokens, len(token_ids)))


def _usage(prompt_tokens: int, completion_tokens: int) -> TokenUsage:
    return TokenUsage(
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        total_tokens=prompt_tokens + completion_tokens,
    )
