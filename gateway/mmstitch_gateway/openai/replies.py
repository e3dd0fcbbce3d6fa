"""Answers in OpenAI's shape: whole, or as the chunks of a stream."""

import time
import uuid
from dataclasses import asdict
from typing import Any

from mmstitch.results import Answer, FinishReason, Summary, TextDelta

Body = dict[str, Any]


class Reply:
    def __init__(self, model: str, include_usage: bool = False) -> None:
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._include_usage = include_usage

    def whole(self, answer: Answer) -> Body:
        summary, message = answer.summary, {"role": "assistant", "content": answer.text}
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [_choice(summary.finish_reason, message=message)],
            "usage": _usage(summary),
            "mmstitch": _extension(summary),
        }

    def opening(self) -> Body:
        return self._chunk(_choice(None, delta={"role": "assistant", "content": ""}))

    def chunks(self, event: TextDelta | Summary) -> list[Body]:
        if isinstance(event, TextDelta):
            return [self._chunk(_choice(None, delta={"content": event.text}))] if event.text else []
        chunks = [self._chunk(_choice(event.finish_reason, delta={}))]
        if self._include_usage:
            chunks.append(self._chunk() | {"usage": _usage(event)})
        chunks[-1]["mmstitch"] = _extension(event)
        return chunks

    def _chunk(self, *choices: Body) -> Body:
        usage = {"usage": None} if self._include_usage else {}
        return {**self._head, "object": "chat.completion.chunk", "choices": choices, **usage}


def _choice(finish_reason: FinishReason | None, **content: Body) -> Body:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(summary: Summary) -> dict[str, int]:
    return {
        "prompt_tokens": summary.prompt_tokens,
        "completion_tokens": summary.completion_tokens,
        "total_tokens": summary.prompt_tokens + summary.completion_tokens,
    }


def _extension(summary: Summary) -> Body:
    return {"images": list(map(asdict, summary.images)), "timings_ms": summary.timings_ms}
