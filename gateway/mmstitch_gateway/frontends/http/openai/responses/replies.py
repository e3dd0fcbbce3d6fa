"""The core's events as a response: whole, or as the events of a stream."""

import itertools
import time
import uuid
from collections.abc import Iterable, Iterator

from mmstitch.errors import MmstitchError
from mmstitch_gateway.backends.events import GenerationStep
from mmstitch_gateway.core.gateway import GenerationEvent, GenerationReport
from mmstitch_gateway.frontends.http.blocks import Block, BlockKind, BlockReply, Logprobs
from mmstitch_gateway.frontends.http.errors import openai_error, status_of
from mmstitch_gateway.frontends.http.exchange import named_events
from mmstitch_gateway.frontends.http.generation import mmstitch_field
from mmstitch_gateway.frontends.http.openai.responses import schema
from mmstitch_gateway.frontends.http.openai.responses.items import OutputItem, output_item
from mmstitch_gateway.frontends.http.openai.responses.tools import ToolSet
from mmstitch_gateway.frontends.http.served_model import ServedModel
from mmstitch_gateway.json_object import JsonObject, without_none

# The request's fields that a response repeats, with their defaults.
_ECHOED: JsonObject = {
    "background": False,
    "instructions": None,
    "max_tool_calls": None,
    "metadata": None,
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt": None,
    "reasoning": None,
    "service_tier": "auto",
    "text": None,
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
    "user": None,
}


class ResponsesReply(BlockReply):
    """The reply to one Responses request."""

    def __init__(
        self, request: schema.ResponsesRequest, tools: ToolSet, model: ServedModel
    ) -> None:
        super().__init__()
        given = request.model_dump(include=set(_ECHOED), exclude_unset=True, by_alias=True)
        self._head = {
            "id": request.request_id or f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name_in_reply(request.model),
            "top_logprobs": (request.top_logprobs or 0) if request.includes_logprobs else None,
            **_ECHOED,
            **without_none(given),
        }
        if not (request.tools or tools.chat_tools):
            self._head["tool_choice"] = "none"
        elif isinstance(request.tool_choice, schema.NamedToolChoice):
            self._head["tool_choice"]["name"] = tools.chosen_function(request.tool_choice.name)
        self._tools = tools
        self._items: list[OutputItem] = []
        self._sequence_numbers = itertools.count()
        # Of an answer that reaches its limit, vLLM 0.32 marks only the response as incomplete.
        # Later versions also mark its last item and its last event, as OpenAI does.
        self._marks_cut_off = not model.runs_on_vllm("0.32")

    def error_events(self, error: MmstitchError) -> bytes:
        """The API has the error's fields in the event. OpenAI's clients raise if it has `error`."""
        body = openai_error(error, status_of(error))
        return named_events(self._numbered([{**body["error"], "type": "error", **body}]))

    def _events(self, event: GenerationEvent) -> Iterator[JsonObject]:
        return self._numbered(super()._events(event))

    def _numbered(self, events: Iterable[JsonObject]) -> Iterator[JsonObject]:
        for event in events:
            event["sequence_number"] = next(self._sequence_numbers)
            yield event

    def _body(self, first_step: GenerationStep, report: GenerationReport) -> JsonObject:
        blocks = self._blocks or [Block(BlockKind.TEXT)]  # clients read output[0]
        self._items = [output_item(block, self._tools) for block in blocks]
        return self._finished_response(first_step, report)

    def _start_events(self, first_step: GenerationStep) -> Iterator[JsonObject]:
        response = self._response(first_step, "in_progress")
        response.update(output=[], usage=None)
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def _open_events(self, block: Block) -> Iterator[JsonObject]:
        self._items.append(output_item(block, self._tools))
        return self._items[block.index].open_events()

    def _piece_events(self, block: Block, piece: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        return self._items[block.index].piece_events(piece, logprobs)

    def _close_events(self, block: Block, *, is_last: bool) -> Iterator[JsonObject]:
        return self._items[block.index].close_events(self._ending() if is_last else "completed")

    def _end_events(
        self, first_step: GenerationStep, report: GenerationReport
    ) -> Iterator[JsonObject]:
        response = self._finished_response(first_step, report)
        yield {"type": f"response.{self._ending()}", "response": response}

    def _ending(self) -> str:
        """The status of the last item, and the name of the last event."""
        is_cut_off = self._finish_reason == "length"
        return "incomplete" if is_cut_off and self._marks_cut_off else "completed"

    def _response(self, first_step: GenerationStep, status: str) -> JsonObject:
        sampling = first_step.sampling
        assert sampling is not None
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return {
            **self._head,
            "status": status,
            "incomplete_details": details,
            "max_output_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
        }

    def _finished_response(
        self, first_step: GenerationStep, report: GenerationReport
    ) -> JsonObject:
        status = "incomplete" if self._finish_reason == "length" else "completed"
        output = [item.body("completed") for item in self._items[:-1]]
        output += [item.body(self._ending()) for item in self._items[-1:]]
        return {
            **self._response(first_step, status),
            "output": output,
            "usage": self._usage_fields(report),
            **mmstitch_field(report),
        }

    def _usage_fields(self, report: GenerationReport) -> JsonObject:
        usage = self._usage
        output_tokens = usage.completion_tokens or 0
        return {
            "input_tokens": report.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": usage.detail("cached_tokens") or 0,
                "cache_write_tokens": usage.detail("created_cache_tokens") or 0,
            },
            "output_tokens": output_tokens,
            "output_tokens_details": {
                "reasoning_tokens": usage.detail("reasoning_tokens") or 0,
                "tool_output_tokens": 0,
            },
            "total_tokens": report.prompt_tokens + output_tokens,
        }
