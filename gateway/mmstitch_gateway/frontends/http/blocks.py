"""An answer as a row of blocks: reasoning, text and tool calls.

Anthropic's Messages API and OpenAI's Responses API both reply in such blocks, and both stream each
one as an opening, pieces and a closing. Only their JSON differs.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from mmstitch_gateway.backends.events import ChoiceDelta, GenerationStep, TokenUsage, ToolCallDelta
from mmstitch_gateway.core.gateway import GenerationEvent, GenerationReport
from mmstitch_gateway.frontends.http.exchange import named_events
from mmstitch_gateway.frontends.http.generation import ReplyFormat
from mmstitch_gateway.json_object import JsonObject

Logprobs = Sequence[JsonObject]  # one for each token, as the chat API lists them


class BlockKind(Enum):
    REASONING = auto()
    TEXT = auto()
    TOOL_CALL = auto()


@dataclass(slots=True)
class Block:
    """One block of an answer. A tool call's pieces are its arguments, as JSON text."""

    kind: BlockKind
    pieces: list[str] = field(default_factory=list)
    logprobs: list[JsonObject] = field(default_factory=list)
    call_id: str = ""
    tool_name: str = ""
    index: int = -1  # its place in the answer, once it is open

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(ReplyFormat):
    """The reply of an API that answers in blocks, and with one choice."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._finish_reason: str | None = None
        self._stop_string: str | None = None
        self._usage = TokenUsage(prompt_tokens=None, completion_tokens=None, total_tokens=None)
        self._first_step: GenerationStep | None = None
        self._open_block: Block | None = None
        self._calls: dict[int | None, Block] = {}  # by the index that their deltas have
        # Parsers emit text in the middle of a call, such as a newline. It must not cut the call.
        self._held_text: list[str] = []

    @abstractmethod
    def _body(self, first_step: GenerationStep, report: GenerationReport) -> JsonObject:
        """A reply that is not streamed."""

    @abstractmethod
    def _start_events(self, first_step: GenerationStep) -> Iterable[JsonObject]:
        """What a stream begins with."""

    @abstractmethod
    def _open_events(self, block: Block) -> Iterable[JsonObject]:
        """The opening of a block, which has no pieces yet."""

    @abstractmethod
    def _piece_events(self, block: Block, piece: str, logprobs: Logprobs) -> Iterable[JsonObject]:
        """A piece that has just been added to its block."""

    @abstractmethod
    def _close_events(self, block: Block, *, is_last: bool) -> Iterable[JsonObject]:
        """The closing of a block."""

    @abstractmethod
    def _end_events(
        self, first_step: GenerationStep, report: GenerationReport
    ) -> Iterable[JsonObject]:
        """What a stream ends with."""

    def whole(self, step: GenerationStep, report: GenerationReport) -> JsonObject:
        self._note_ending(step)
        (choice,) = step.choices
        if choice.reasoning:
            self._blocks.append(Block(BlockKind.REASONING, [choice.reasoning]))
        if choice.text:
            self._blocks.append(Block(BlockKind.TEXT, [choice.text], list(_logprobs(choice))))
        for call in choice.tool_calls:
            block = Block(BlockKind.TOOL_CALL, [call.arguments or ""])
            block.call_id = call.id or ""
            block.tool_name = call.name or ""
            self._blocks.append(block)
        for index, block in enumerate(self._blocks):
            block.index = index
        return self._body(step, report)

    def server_sent_events(self, event: GenerationEvent) -> bytes:
        return named_events(self._events(event))

    def _events(self, event: GenerationEvent) -> Iterator[JsonObject]:
        if isinstance(event, GenerationReport):
            assert self._first_step is not None
            yield from self._close(is_last=True)
            yield from self._end_events(self._first_step, event)
            return
        if self._first_step is None:
            self._first_step = event
            yield from self._start_events(event)
        self._note_ending(event)
        for choice in event.choices:
            if choice.reasoning:
                yield from self._write(BlockKind.REASONING, choice.reasoning)
            if choice.text and self._is_open(BlockKind.TOOL_CALL):
                self._held_text.append(choice.text)
            elif choice.text:
                yield from self._write(BlockKind.TEXT, choice.text, _logprobs(choice))
            for call in choice.tool_calls:
                yield from self._write_call(call)

    def _note_ending(self, step: GenerationStep) -> None:
        self._usage = step.usage or self._usage
        for choice in step.choices:
            if choice.finish_reason:
                self._finish_reason = choice.finish_reason
                stop = choice.extra.get("stop_reason")  # or the ID of a stop token
                self._stop_string = stop if isinstance(stop, str) else None

    def _is_open(self, kind: BlockKind) -> bool:
        return self._open_block is not None and self._open_block.kind is kind

    def _write(self, kind: BlockKind, piece: str, logprobs: Logprobs = ()) -> Iterator[JsonObject]:
        if not self._is_open(kind):
            yield from self._open(Block(kind))
        yield from self._extend(self._blocks[-1], piece, logprobs)

    def _write_call(self, call: ToolCallDelta) -> Iterator[JsonObject]:
        """A call opens once its name is known. Arguments that came before it wait until then."""
        block = self._calls.setdefault(call.index, Block(BlockKind.TOOL_CALL))
        arguments = call.arguments or ""
        if not block.tool_name:
            block.call_id = call.id or block.call_id
            if not call.name:
                block.pieces.append(arguments)
                return
            block.tool_name = call.name
            arguments = block.text + arguments
            block.pieces.clear()
            yield from self._open(block)
        if arguments:
            yield from self._extend(block, arguments, ())

    def _open(self, block: Block) -> Iterator[JsonObject]:
        yield from self._close(is_last=False)
        block.index = len(self._blocks)
        self._blocks.append(block)
        self._open_block = block
        yield from self._open_events(block)

    def _extend(self, block: Block, piece: str, logprobs: Logprobs) -> Iterable[JsonObject]:
        block.pieces.append(piece)
        block.logprobs += logprobs
        return self._piece_events(block, piece, logprobs)

    def _close(self, *, is_last: bool) -> Iterator[JsonObject]:
        """Close the open block. Text that was held for it follows as a block of its own."""
        block, self._open_block = self._open_block, None
        held_text = "".join(self._held_text)
        self._held_text.clear()
        if block:
            yield from self._close_events(block, is_last=is_last and not held_text)
        if held_text:
            yield from self._write(BlockKind.TEXT, held_text)
            yield from self._close(is_last=is_last)


def _logprobs(choice: ChoiceDelta) -> Logprobs:
    logprobs: Logprobs = (choice.extra.get("logprobs") or {}).get("content") or ()
    return logprobs
