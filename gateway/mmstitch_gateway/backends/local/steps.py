"""The local model's text as the steps of a backend."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from mmstitch.types.results import FinishReason, TextDelta
from mmstitch_gateway.backends.events import ChoiceDelta, GenerationStep, TokenUsage


@dataclass(frozen=True)
class Ending:
    """Why an answer ended."""

    reason: FinishReason
    stop_string: str | None

    def as_choice(self) -> ChoiceDelta:
        extra = {"stop_reason": self.stop_string} if self.stop_string else {}  # vLLM's name for it
        return ChoiceDelta(finish_reason=self.reason, extra=extra)


async def streamed_steps(
    deltas: AsyncIterator[TextDelta | Ending], prompt_tokens: int
) -> AsyncIterator[GenerationStep]:
    """A step for each delta, one for the finish reason, and one for the usage."""
    completion_tokens = 0
    async for delta in deltas:
        if isinstance(delta, Ending):
            choice = delta.as_choice()
        else:
            completion_tokens += len(delta.token_ids)
            choice = ChoiceDelta(text=delta.text or None, token_ids=delta.token_ids)
        yield GenerationStep(choices=[choice])
    yield GenerationStep(usage=_usage(prompt_tokens, completion_tokens))


async def whole_step(
    deltas: AsyncIterator[TextDelta | Ending], prompt_tokens: int
) -> GenerationStep:
    """One step with the whole answer."""
    texts = []
    token_ids: list[int] = []
    choice = ChoiceDelta()
    async for delta in deltas:
        if isinstance(delta, Ending):
            choice = delta.as_choice()
        else:
            texts.append(delta.text)
            token_ids += delta.token_ids
    choice.text = "".join(texts)
    choice.token_ids = token_ids
    return GenerationStep(choices=[choice], usage=_usage(prompt_tokens, len(token_ids)))


def _usage(prompt_tokens: int, completion_tokens: int) -> TokenUsage:
    return TokenUsage(
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        total_tokens=prompt_tokens + completion_tokens,
    )
