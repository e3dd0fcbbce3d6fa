"""Answers in OpenAI's shape."""

import time
import uuid
from dataclasses import asdict
from typing import Any

from mmstitch.results import Answer, Summary


def completion_body(model: str, answer: Answer) -> dict[str, Any]:
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": answer.text},
        "logprobs": None,
        "finish_reason": answer.summary.finish_reason,
    }
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice],
        "usage": _usage(answer.summary),
        "mmstitch": _extension(answer.summary),
    }


def _usage(summary: Summary) -> dict[str, int]:
    return {
        "prompt_tokens": summary.prompt_tokens,
        "completion_tokens": summary.completion_tokens,
        "total_tokens": summary.prompt_tokens + summary.completion_tokens,
    }


def _extension(summary: Summary) -> dict[str, Any]:
    return {"images": list(map(asdict, summary.images)), "timings_ms": summary.timings_ms}
