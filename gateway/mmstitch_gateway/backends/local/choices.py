"""Plain text as the one choice of an OpenAI reply."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from mmstitch.types.results import FinishReason, TextDelta
from mmstitch_gateway.backends.base import Body


async def as_choices(
    events: AsyncGenerator[TextDelta | FinishReason], prompt_tokens: int, stream: bool
) -> AsyncGenerator[Body]:
    texts, count = [], 0
    async with aclosing(events):
        async for event in events:
            if isinstance(event, FinishReason):
                reason = event
                continue
            texts.append(event.text)
            count += len(event.token_ids)
            if stream and event.text:
                yield {"choices": [_choice(None, delta={"content": event.text})]}
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": count,
        "total_tokens": prompt_tokens + count,
    }
    if stream:
        yield {"choices": [_choice(reason, delta={})]}
        yield {"choices": [], "usage": usage}
    else:
        message = {"role": "assistant", "content": "".join(texts)}
        yield {"choices": [_choice(reason, message=message)], "usage": usage}


def _choice(finish_reason: FinishReason | None, **content: Body) -> Body:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
