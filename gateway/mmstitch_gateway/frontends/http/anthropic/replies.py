"""The core's events as an Anthropic message: whole, or as the events of a stream."""

import uuid
from collections.abc import Iterator

from mmstitch.errors import InvalidRequestError, MmstitchError
from mmstitch.wire.prompts import parse_json_object
from mmstitch_gateway.backends.events import GenerationStep
from mmstitch_gateway.core.gateway import GenerationReport
from mmstitch_gateway.frontends.http.blocks import Block, BlockKind, BlockReply, Logprobs
from mmstitch_gateway.frontends.http.errors import anthropic_error, status_of
from mmstitch_gateway.frontends.http.exchange import named_events
from mmstitch_gateway.frontends.http.generation import mmstitch_field
from mmstitch_gateway.frontends.http.surrogates import replace_lone_surrogates
from mmstitch_gateway.json_object import JsonObject, without_none

# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    BlockKind.REASONING: ("thinking_delta", "thinking"),
    BlockKind.TEXT: ("text_delta", "text"),
    BlockKind.TOOL_CALL: ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    """The reply to one Messages request."""

    def __init__(self, model: str) -> None:
        super().__init__()
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def error_events(self, error: MmstitchError) -> bytes:
        return named_events([anthropic_error(error, status_of(error))])

    def _body(self, first_step: GenerationStep, report: GenerationReport) -> JsonObject:
        content = []
        for block in self._blocks or [Block(BlockKind.TEXT)]:  # clients read content[0]
            content.append(_content_block(block))
            if block.kind is BlockKind.REASONING:
                content[-1]["signature"] = _signature()
        return {
            **self._head,
            "content": content,
            **self._stop_fields(),
            "usage": self._usage_fields(report),
            **mmstitch_field(report),
        }

    def _start_events(self, first_step: GenerationStep) -> Iterator[JsonObject]:
        usage = {"input_tokens": len(first_step.prompt_token_ids or ()), "output_tokens": 0}
        unfinished = {"stop_reason": None, "stop_sequence": None, "usage": usage}
        yield {"type": "message_start", "message": {**self._head, "content": [], **unfinished}}

    def _open_events(self, block: Block) -> Iterator[JsonObject]:
        yield _block_event("start", block, content_block=_content_block(block))

    def _piece_events(self, block: Block, piece: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        delta_type, field = _DELTAS[block.kind]
        yield _block_event("delta", block, delta={"type": delta_type, field: piece})

    def _close_events(self, block: Block, *, is_last: bool) -> Iterator[JsonObject]:
        if block.kind is BlockKind.REASONING:
            delta = {"type": "signature_delta", "signature": _signature()}
            yield _block_event("delta", block, delta=delta)
        yield _block_event("stop", block)

    def _end_events(
        self, first_step: GenerationStep, report: GenerationReport
    ) -> Iterator[JsonObject]:
        usage = self._usage_fields(report)
        yield {"type": "message_delta", "delta": self._stop_fields(), "usage": usage}
        yield {"type": "message_stop", **mmstitch_field(report)}

    def _stop_fields(self) -> JsonObject:
        reason = self._stop_reason()
        stop_sequence = self._stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _stop_reason(self) -> str | None:
        if self._finish_reason == "length":
            return "max_tokens"
        if self._finish_reason not in ("stop", "tool_calls"):
            return None
        calls = [block for block in self._blocks if block.kind is BlockKind.TOOL_CALL]
        # A client runs the calls on "tool_use", and must not run one that a stop string cut short.
        is_call_whole = bool(calls and calls[-1].text and _arguments(calls[-1]) is not None)
        if self._stop_string and not is_call_whole:
            return "stop_sequence"
        return "tool_use" if calls else "end_turn"

    def _usage_fields(self, report: GenerationReport) -> JsonObject:
        """In this API, `input_tokens` leaves out the tokens that the other two counts have."""
        cache_counts = without_none(
            {
                "cache_read_input_tokens": self._usage.detail("cached_tokens"),
                "cache_creation_input_tokens": self._usage.detail("created_cache_tokens"),
            }
        )
        return {
            "input_tokens": max(0, report.prompt_tokens - sum(cache_counts.values())),
            "output_tokens": self._usage.completion_tokens or 0,
            **cache_counts,
        }


def _block_event(name: str, block: Block, **fields: object) -> JsonObject:
    return {"type": f"content_block_{name}", "index": block.index, **fields}


def _content_block(block: Block) -> JsonObject:
    if block.kind is BlockKind.REASONING:
        return {"type": "thinking", "thinking": block.text}
    if block.kind is BlockKind.TEXT:
        return {"type": "text", "text": block.text}
    arguments = _arguments(block) or {}
    return {"type": "tool_use", "id": block.call_id, "name": block.tool_name, "input": arguments}


def _arguments(call: Block) -> JsonObject | None:
    """None if they are no JSON object, as when the answer was cut off."""
    text = replace_lone_surrogates(call.text.encode()).decode()
    try:
        return parse_json_object(text, "a tool call's arguments")
    except InvalidRequestError:
        return None


def _signature() -> str:
    """Clients require one on a thinking block, and send it back. Nothing checks it."""
    return uuid.uuid4().hex
