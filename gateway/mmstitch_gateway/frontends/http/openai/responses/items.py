"""The output items of a response. Each kind writes one block: whole, and as a stream's events."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Literal

from pydantic_core import from_json

from mmstitch_gateway.frontends.http.blocks import Block, BlockKind, Logprobs
from mmstitch_gateway.frontends.http.openai.responses.tools import (
    CUSTOM_INPUT,
    DeclaredTool,
    ToolSet,
)
from mmstitch_gateway.json_object import JsonObject


class OutputItem(ABC):
    """One item of a response's `output`."""

    id_prefix: ClassVar[str]

    def __init__(self, block: Block) -> None:
        self._block = block
        self._id = f"{self.id_prefix}_{uuid.uuid4().hex}"

    @abstractmethod
    def body(self, status: str) -> JsonObject:
        """The item with what it has so far."""

    def open_events(self) -> Iterator[JsonObject]:
        yield self._item_event("added", "in_progress")

    @abstractmethod
    def piece_events(self, piece: str, logprobs: Logprobs) -> Iterator[JsonObject]: ...

    def close_events(self, status: str) -> Iterator[JsonObject]:
        yield self._item_event("done", status)

    def _item_event(self, name: str, status: str) -> JsonObject:
        place = {"output_index": self._block.index}
        return {"type": f"response.output_item.{name}", **place, "item": self.body(status)}

    def _event(self, name: str, /, **fields: object) -> JsonObject:
        place = {"item_id": self._id, "output_index": self._block.index}
        return {"type": f"response.{name}", **place, **fields}


class _ItemWithPart(OutputItem):
    """An item whose text is the one part of its `content`."""

    @abstractmethod
    def _part(self) -> JsonObject: ...

    @abstractmethod
    def _text_done_event(self) -> JsonObject: ...

    def open_events(self) -> Iterator[JsonObject]:
        yield from super().open_events()
        yield self._event("content_part.added", content_index=0, part=self._part())

    def close_events(self, status: str) -> Iterator[JsonObject]:
        yield self._text_done_event()
        yield self._event("content_part.done", content_index=0, part=self._part())
        yield from super().close_events(status)


class MessageItem(_ItemWithPart):
    """The answer's text."""

    id_prefix = "msg"

    def body(self, status: str) -> JsonObject:
        content = [self._part()] if self._block.pieces else []
        head = {"id": self._id, "type": "message", "role": "assistant"}
        return {**head, "status": status, "content": content}

    def piece_events(self, piece: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        brief = [_without_bytes(token) for token in logprobs]
        yield self._event("output_text.delta", content_index=0, delta=piece, logprobs=brief)

    def _part(self) -> JsonObject:
        block = self._block
        logprobs = (block.logprobs or None) if block.pieces else []
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _text_done_event(self) -> JsonObject:
        return self._event("output_text.done", content_index=0, text=self._block.text, logprobs=[])


class ReasoningItem(_ItemWithPart):
    """The model's reasoning, in full. There is no summary."""

    id_prefix = "rs"
    _is_streamed = False

    def open_events(self) -> Iterator[JsonObject]:
        self._is_streamed = True
        return super().open_events()

    def body(self, status: str) -> JsonObject:
        content = [self._part()] if self._block.pieces else None
        head = {"id": self._id, "type": "reasoning"}
        shown_status = status if self._is_streamed else None  # as in vLLM
        return {**head, "status": shown_status, "summary": [], "content": content}

    def piece_events(self, piece: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        yield self._event("reasoning_text.delta", content_index=0, delta=piece)

    def _part(self) -> JsonObject:
        return {"type": "reasoning_text", "text": self._block.text}

    def _text_done_event(self) -> JsonObject:
        return self._event("reasoning_text.done", content_index=0, text=self._block.text)


class FunctionCallItem(OutputItem):
    """A call of a function tool."""

    id_prefix = "fc"

    def __init__(self, block: Block, tool: DeclaredTool) -> None:
        super().__init__(block)
        self._tool = tool

    def body(self, status: str) -> JsonObject:
        return {
            "id": self._id,
            "type": "function_call",
            "status": status,
            "call_id": self._block.call_id,
            "namespace": self._tool.namespace,
            "name": self._tool.name,
            "arguments": self._block.text,
        }

    def piece_events(self, piece: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        yield self._event("function_call_arguments.delta", delta=piece)

    def close_events(self, status: str) -> Iterator[JsonObject]:
        call = {"name": self._tool.name, "arguments": self._block.text}
        yield self._event("function_call_arguments.done", **call)
        yield from super().close_events(status)


class CustomCallItem(OutputItem):
    """A call of a custom tool. The model writes it as a function's, with the input inside."""

    id_prefix = "ctc"

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._sent_input = ""

    def body(self, status: str) -> JsonObject:
        return {
            "id": self._id,
            "type": "custom_tool_call",
            "call_id": self._block.call_id,
            "name": self._block.tool_name,
            "input": self._whole_input(),
        }

    def piece_events(self, piece: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        yield from self._catch_up(self._input(allow_partial="trailing-strings") or "")

    def close_events(self, status: str) -> Iterator[JsonObject]:
        whole_input = self._whole_input()
        yield from self._catch_up(whole_input)
        yield self._event("custom_tool_call_input.done", input=whole_input)
        yield from super().close_events(status)

    def _catch_up(self, text: str) -> Iterator[JsonObject]:
        if len(text) > len(self._sent_input):
            delta = text.removeprefix(self._sent_input)
            self._sent_input = text
            yield self._event("custom_tool_call_input.delta", delta=delta)

    def _whole_input(self) -> str:
        """Arguments of any other form are the input as they stand."""
        text = self._input(allow_partial="off")
        return self._block.text if text is None else text

    def _input(self, allow_partial: Literal["off", "trailing-strings"]) -> str | None:
        try:
            arguments = from_json(self._block.text, allow_partial=allow_partial)
        except ValueError:
            return None
        text = arguments.get(CUSTOM_INPUT) if isinstance(arguments, dict) else None
        return text if isinstance(text, str) else None


class SearchCallItem(OutputItem):
    """A call of the client's tool search. The API has no event for its pieces."""

    id_prefix = "tsc"

    def body(self, status: str) -> JsonObject:
        return {
            "id": self._id,
            "type": "tool_search_call",
            "status": status,
            "call_id": self._block.call_id,
            "execution": "client",
            "arguments": self._arguments(),
        }

    def piece_events(self, piece: str, logprobs: Logprobs) -> Iterator[JsonObject]:
        return iter(())

    def _arguments(self) -> object:
        try:
            return from_json(self._block.text or "{}")
        except ValueError:  # they were cut off
            return self._block.text


def output_item(block: Block, tools: ToolSet) -> OutputItem:
    if block.kind is BlockKind.TEXT:
        return MessageItem(block)
    if block.kind is BlockKind.REASONING:
        return ReasoningItem(block)
    tool = tools.called(block.tool_name)
    if tool.type == "custom":
        return CustomCallItem(block)
    if tool.type == "tool_search":
        return SearchCallItem(block)
    return FunctionCallItem(block, tool)


def _without_bytes(token: JsonObject) -> JsonObject:
    def brief(entry: JsonObject) -> JsonObject:
        return {"token": entry["token"], "logprob": entry["logprob"]}

    return brief(token) | {"top_logprobs": [brief(top) for top in token["top_logprobs"]]}
