"""What a backend yields while it generates, whichever frontend will send it on.

None means that the backend said nothing, which is not the same as an empty string. Each `extra`
holds what the engine sent beyond the typed fields, under the engine's own names. A frontend passes
those on unread, or drops them if its API has no place for them.

These are made for every token, so they are not frozen, which would make them slower to build.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True, kw_only=True)
class ToolCallDelta:
    """A tool call, or in a stream the next piece of one."""

    index: int | None = None  # in a stream: which call this piece belongs to
    id: str | None = None
    name: str | None = None
    arguments: str | None = None  # JSON text, whole once the pieces are joined
    extra: Mapping[str, Any] = field(default_factory=dict)
    function_extra: Mapping[str, Any] = field(default_factory=dict)  # beside name and arguments


@dataclass(slots=True, kw_only=True)
class ChoiceDelta:
    """What one step adds to one of a request's `n` answers."""

    index: int = 0
    text: str | None = None  # whole characters, so it may lag behind the tokens
    reasoning: str | None = None
    tool_calls: Sequence[ToolCallDelta] = ()
    token_ids: Sequence[int] | None = None
    finish_reason: str | None = None  # "stop", "length", "tool_calls", or an engine's own
    extra: Mapping[str, Any] = field(default_factory=dict)  # such as logprobs and stop_reason
    message_extra: Mapping[str, Any] = field(default_factory=dict)  # beside text and tool calls


@dataclass(slots=True, kw_only=True)
class TokenUsage:
    """A request's token counts."""

    prompt_tokens: int | None
    completion_tokens: int | None
    total_tokens: int | None
    extra: Mapping[str, Any] = field(default_factory=dict)  # such as prompt_tokens_details

    def detail(self, name: str) -> int | None:
        """A count from the engine's details, such as `cached_tokens` or `reasoning_tokens`."""
        prompt = self.extra.get("prompt_tokens_details") or {}
        completion = self.extra.get("completion_tokens_details") or {}
        count: int | None = (prompt | completion).get(name)
        return count


@dataclass(slots=True, kw_only=True)
class SamplingInEffect:
    """How a backend samples an answer, once it has filled in its defaults."""

    max_tokens: int
    temperature: float
    top_p: float
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


@dataclass(slots=True, kw_only=True)
class GenerationStep:
    """One event of a backend's stream."""

    choices: Sequence[ChoiceDelta] = ()
    usage: TokenUsage | None = None
    prompt_token_ids: Sequence[int] | None = None  # in the first step
    sampling: SamplingInEffect | None = None  # in the first step
    extra: Mapping[str, Any] = field(default_factory=dict)  # such as prompt_logprobs
