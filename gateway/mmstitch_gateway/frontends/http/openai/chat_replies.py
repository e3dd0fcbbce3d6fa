"""The core's events as an OpenAI chat completion: whole, or as the chunks of a stream."""

import time
import uuid

from mmstitch.errors import MmstitchError
from mmstitch_gateway.backends.events import ChoiceDelta, GenerationStep, ToolCallDelta
from mmstitch_gateway.core.gateway import GenerationEvent, GenerationReport
from mmstitch_gateway.frontends.http.exchange import server_sent_event
from mmstitch_gateway.frontends.http.generation import ReplyFormat, mmstitch_field
from mmstitch_gateway.frontends.http.openai.chunks import END_OF_STREAM, error_chunk, usage_fields
from mmstitch_gateway.json_object import JsonObject, without_none


class ChatReply(ReplyFormat):
    """The reply to one chat completion request."""

    def __init__(self, model: str, *, include_usage: bool, return_token_ids: bool) -> None:
        self._head = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._include_usage = include_usage
        self._return_token_ids = return_token_ids
        self._started_choices: set[int] = set()
        # A chunk that may be the stream's last waits here, because the last carries the report.
        self._held_chunk: JsonObject | None = None

    def whole(self, step: GenerationStep, report: GenerationReport) -> JsonObject:
        choices = []
        for choice in step.choices:
            message = {"role": "assistant", **_message(choice)}
            choices.append(self._choice(choice, "message", message))
        return {
            **self._head,
            "object": "chat.completion",
            "choices": choices,
            **_usage_and_extra(step),
            **self._prompt_token_ids(step),
            **mmstitch_field(report),
        }

    def server_sent_events(self, event: GenerationEvent) -> bytes:
        if isinstance(event, GenerationStep):
            return b"".join(map(server_sent_event, self._chunks(event)))
        if self._held_chunk is None:
            return END_OF_STREAM
        return server_sent_event(self._held_chunk | mmstitch_field(event)) + END_OF_STREAM

    def error_events(self, error: MmstitchError) -> bytes:
        return error_chunk(error)

    def _chunks(self, step: GenerationStep) -> list[JsonObject]:
        """The chunks that can be sent now that `step` has come."""
        if not self._is_shown(step):
            return []
        chunks = [self._held_chunk] if self._held_chunk else []
        self._held_chunk = None

        prompt_token_ids = self._prompt_token_ids(step)
        choices = []
        for choice in step.choices:
            if choice.index not in self._started_choices:
                self._started_choices.add(choice.index)
                chunks.append(self._chunk([_opening_choice(choice.index)], prompt_token_ids))
                prompt_token_ids = {}  # vLLM's clients look for them in the first chunk alone
            delta = _message(choice)
            delta.pop("role", None)  # the opening chunk had it
            choices.append(self._choice(choice, "delta", delta))
        chunk = self._chunk(choices, _usage_and_extra(step) | prompt_token_ids)
        may_be_last = all(choice.finish_reason for choice in step.choices)
        if may_be_last:
            self._held_chunk = chunk
        else:
            chunks.append(chunk)
        return chunks

    def _is_shown(self, step: GenerationStep) -> bool:
        """Whether a step has anything for this client."""
        if not step.choices:
            return self._include_usage
        return self._return_token_ids or any(map(_has_more_than_token_ids, step.choices))

    def _chunk(self, choices: list[JsonObject], fields: JsonObject) -> JsonObject:
        chunk: JsonObject = {**self._head, "object": "chat.completion.chunk", "choices": choices}
        if self._include_usage:
            chunk["usage"] = None
        chunk.update(fields)
        return chunk

    def _choice(self, choice: ChoiceDelta, message_field: str, message: JsonObject) -> JsonObject:
        body: JsonObject = {
            "index": choice.index,
            message_field: message,
            "logprobs": None,
            "finish_reason": choice.finish_reason,
            **choice.extra,
        }
        if self._return_token_ids:
            body["token_ids"] = choice.token_ids
        return body

    def _prompt_token_ids(self, step: GenerationStep) -> JsonObject:
        if self._return_token_ids and step.prompt_token_ids is not None:
            return {"prompt_token_ids": step.prompt_token_ids}
        return {}


def _has_more_than_token_ids(choice: ChoiceDelta) -> bool:
    return choice.text is not None or bool(choice.finish_reason or choice.extra or _message(choice))


def _opening_choice(index: int) -> JsonObject:
    delta = {"role": "assistant", "content": ""}
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _message(choice: ChoiceDelta) -> JsonObject:
    message = without_none({"content": choice.text, "reasoning": choice.reasoning})
    if choice.tool_calls:
        message["tool_calls"] = [_tool_call(call) for call in choice.tool_calls]
    message.update(choice.message_extra)
    return message


def _tool_call(call: ToolCallDelta) -> JsonObject:
    body = without_none({"index": call.index, "id": call.id})
    body.update(call.extra)
    function = without_none({"name": call.name, "arguments": call.arguments})
    function.update(call.function_extra)
    if function:
        body["function"] = function
    return body


def _usage_and_extra(step: GenerationStep) -> JsonObject:
    fields = dict(step.extra)
    if step.usage:
        fields["usage"] = usage_fields(step.usage)
    return fields
