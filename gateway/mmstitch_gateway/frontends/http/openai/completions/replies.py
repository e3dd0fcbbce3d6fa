"""The core's events as a completion: whole, or as the chunks of a stream."""

import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from mmstitch_gateway.backends.events import ChoiceDelta, GenerationStep, TokenUsage
from mmstitch_gateway.frontends.http.exchange import server_sent_event
from mmstitch_gateway.frontends.http.openai.chunks import END_OF_STREAM, usage_fields
from mmstitch_gateway.frontends.http.openai.completions.schema import CompletionRequest
from mmstitch_gateway.json_object import JsonObject

# A token's text, its log-probability, and the likeliest tokens' by their text.
_Scored = tuple[str, float | None, dict[str, float] | None]


@dataclass(frozen=True, kw_only=True)
class EncodedPrompt:
    """One of a request's prompts."""

    index: int
    token_ids: Sequence[int]
    echoed_text: str = ""
    first_token: str = ""  # for an echo with log-probabilities, of which the first token has none


@dataclass
class _ChoiceProgress:
    has_begun: bool = False
    text_offset: int = 0


@dataclass
class _Totals:
    """The usage of all of a request's prompts."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: list[int] = field(default_factory=list)

    def add(self, usage: TokenUsage) -> None:
        self.prompt_tokens += usage.prompt_tokens or 0
        self.completion_tokens += usage.completion_tokens or 0
        cached = usage.detail("cached_tokens")
        if cached is not None:
            self.cached_tokens.append(cached)

    def as_json(self) -> JsonObject:
        details = {"cached_tokens": sum(self.cached_tokens)} if self.cached_tokens else None
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": details,
        }


class CompletionReply:
    """The reply to one completion request. The steps of its prompts may come in any order."""

    def __init__(self, request: CompletionRequest, model: str) -> None:
        self._head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._request = request
        self._progress: dict[int, _ChoiceProgress] = {}
        self._totals = _Totals()

    def whole(self, answers: Iterable[tuple[EncodedPrompt, GenerationStep]]) -> JsonObject:
        choices = []
        for prompt, step in answers:
            if step.usage:
                self._totals.add(step.usage)
            prompt_logprobs = {"prompt_logprobs": step.extra.get("prompt_logprobs")}
            choices += [self._choice(prompt, step, c) | prompt_logprobs for c in step.choices]
        return {**self._head, "choices": choices, "usage": self._totals.as_json()}

    def server_sent_events(self, prompt: EncodedPrompt, step: GenerationStep) -> bytes:
        if not step.choices:
            if step.usage:
                self._totals.add(step.usage)
            return b""
        choices = [self._choice(prompt, step, choice) for choice in step.choices]
        chunk: JsonObject = {**self._head, "choices": choices}
        if step.usage:  # with `continuous_usage_stats`
            chunk["usage"] = usage_fields(step.usage)
        return server_sent_event(chunk)

    def last_events(self) -> bytes:
        if not self._request.includes_usage:
            return END_OF_STREAM
        chunk = {**self._head, "choices": [], "usage": self._totals.as_json()}
        return server_sent_event(chunk) + END_OF_STREAM

    def _choice(
        self, prompt: EncodedPrompt, step: GenerationStep, delta: ChoiceDelta
    ) -> JsonObject:
        request = self._request
        index = prompt.index * (request.n or 1) + delta.index
        progress = self._progress.setdefault(index, _ChoiceProgress())
        is_first = not progress.has_begun
        progress.has_begun = True

        texts = []
        scored: list[_Scored] = []
        if request.echo and is_first:
            texts.append(prompt.echoed_text)
            scored += _scored_prompt(prompt, step.extra.get("prompt_logprobs"), request.logprobs)
        if request.max_tokens != 0:  # then the caller wants only the echo
            texts.append(delta.text or "")
            scored += _scored_answer(delta)
        choice = {
            "index": index,
            "text": "".join(texts),
            "logprobs": None if request.logprobs is None else _logprobs(scored, progress),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.extra.get("stop_reason"),
        }
        if request.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if is_first and (request.return_token_ids or (request.echo and request.stream)):
            choice["prompt_token_ids"] = prompt.token_ids
        return choice


def _scored_prompt(
    prompt: EncodedPrompt, positions: Sequence[JsonObject | None] | None, count: int | None
) -> Iterator[_Scored]:
    """`positions` is vLLM's `prompt_logprobs`: for each, the prompt's token and the likeliest."""
    if positions is None or count is None:
        return
    for token_id, by_id in zip(prompt.token_ids, positions, strict=True):
        if by_id is None:
            yield prompt.first_token, None, None
            continue
        listed = list(by_id.values())[: None if count < 0 else count + 1]
        own = by_id[str(token_id)]
        top = {entry["decoded_token"]: entry["logprob"] for entry in listed}
        yield own["decoded_token"], own["logprob"], top


def _scored_answer(delta: ChoiceDelta) -> Iterator[_Scored]:
    for token in (delta.extra.get("logprobs") or {}).get("content") or ():
        top = {entry["token"]: entry["logprob"] for entry in token["top_logprobs"]}
        yield token["token"], token["logprob"], top


def _logprobs(scored: Sequence[_Scored], progress: _ChoiceProgress) -> JsonObject:
    offsets = []
    for text, _, _ in scored:
        offsets.append(progress.text_offset)
        progress.text_offset += len(text)
    return {
        "text_offset": offsets,
        "tokens": [text for text, _, _ in scored],
        "token_logprobs": [logprob for _, logprob, _ in scored],
        "top_logprobs": [top for _, _, top in scored],
    }
