"""Parses tool calls and reasoning through vLLM's derender route, on servers older than 0.34.

That route works from token IDs alone, so it lacks what the engine does for the chat route. It
keeps special tokens and the stop string, and gives other finish reasons and call IDs. This module
corrects each of those, so that a reply is what the chat route would have sent.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field

from pydantic_core import to_json

from mmstitch_gateway.json_object import JsonObject

_CALL_ID_LENGTH = 9  # Mistral's templates refuse any other when a client sends the call back


@dataclass
class _ChoiceState:
    """How far the parsing of one streamed choice has come."""

    held_ids: list[int] = field(default_factory=list)  # they may be the start of a stop string
    parser_state: JsonObject | None = None  # vLLM's own, which each call hands to the next
    has_tool_calls: bool = False


class Derenderer:
    """A parser for one request, which adds a `message` or a `delta` to each generated choice."""

    def __init__(
        self,
        post: Callable[[bytes], Awaitable[JsonObject]],
        chat: JsonObject,
        prompt_ids: list[int],
        skipped_ids: set[int],
    ) -> None:
        """`post` calls the route. `skipped_ids` are the special tokens that the text leaves out."""
        self._post = post
        # A stream makes a call for each token. What all of them repeat is encoded once.
        repeated = {"model": chat["model"], "chat_request": chat, "prompt_token_ids": prompt_ids}
        self._repeated_fields = to_json(repeated).removesuffix(b"}")
        self._chat = chat
        self._prompt_ids = prompt_ids
        self._skipped_ids = skipped_ids
        self._keeps_stop = bool(chat.get("include_stop_str_in_output"))
        stops = chat.get("stop") or []
        if isinstance(stops, str):
            stops = [stops]
        # A token has at least one byte, so this many held back cover the longest stop string.
        self._hold_back = max((len(stop.encode()) for stop in stops), default=0)

    async def whole(self, output: JsonObject) -> JsonObject:
        """Parse an answer that is not streamed."""
        for choice in output["choices"]:
            message = await self._parse_message(self._visible_ids(choice))
            tool_calls = message.get("tool_calls") or []
            if self._chat.get("parallel_tool_calls") is False:
                del tool_calls[1:]
            for call in tool_calls:
                call["id"] = call["id"][-_CALL_ID_LENGTH:]
            choice["message"] = message
            self._match_chat_route(choice, message, has_tool_calls=bool(tool_calls))
        return output

    async def stream(self, outputs: AsyncGenerator[JsonObject]) -> AsyncGenerator[JsonObject]:
        """Parse a stream.

        vLLM parses the whole answer again on each call. To keep up, a call takes all the tokens
        that arrived during the one before.
        """
        states: defaultdict[int, _ChoiceState] = defaultdict(_ChoiceState)
        async with aclosing(_in_batches(outputs)) as batches:
            async for batch in batches:
                for output in _merged(batch):
                    for choice in output["choices"]:
                        await self._add_delta(choice, states[choice["index"]])
                    yield output

    async def _parse_message(self, ids: list[int]) -> JsonObject:
        if not ids:
            return {"role": "assistant", "content": ""}
        response = {
            "choices": [{"index": 0, "token_ids": ids}],
            "prompt_token_ids": self._prompt_ids,
        }
        reply = await self._call(generate_response=response)
        message: JsonObject = reply["choices"][0]["message"]
        return message

    async def _add_delta(self, choice: JsonObject, state: _ChoiceState) -> None:
        finish_reason = choice["finish_reason"]
        ids = state.held_ids + self._visible_ids(choice)
        ready_count = len(ids) if finish_reason else max(0, len(ids) - self._hold_back)
        ready_ids = ids[:ready_count]
        state.held_ids = ids[ready_count:]

        delta: JsonObject = {}
        if ready_ids or finish_reason:
            tokens = {"index": 0, "token_ids": ready_ids, "finish_reason": finish_reason}
            reply = await self._call(
                stream=True, generate_chunk={"choices": [tokens]}, stream_state=state.parser_state
            )
            state.parser_state = reply["stream_state"]
            delta = _without_nulls(reply["chunk"]["choices"][0]["delta"])
        if delta.get("tool_calls"):
            state.has_tool_calls = True
        choice["delta"] = delta
        self._match_chat_route(choice, delta, has_tool_calls=state.has_tool_calls)

    def _visible_ids(self, choice: JsonObject) -> list[int]:
        """The choice's tokens, without its stop token and the special tokens that are skipped."""
        ids = choice["token_ids"]
        if choice["finish_reason"] == "stop":
            ends_with_stop_token = not isinstance(choice["stop_reason"], str)
            if ends_with_stop_token and not self._keeps_stop:
                ids = ids[:-1]
        return [token_id for token_id in ids if token_id not in self._skipped_ids]

    def _match_chat_route(
        self, choice: JsonObject, message: JsonObject, *, has_tool_calls: bool
    ) -> None:
        """Cut the text at its stop string, set the finish reason, and hide reasoning if asked."""
        stop = choice["stop_reason"]
        if isinstance(stop, str):
            ending = stop if self._keeps_stop else ""
            for name in ("content", "reasoning"):
                text = message.get(name) or ""
                if stop in text:
                    message[name] = text.partition(stop)[0] + ending

        tool_choice = self._chat.get("tool_choice", "auto")
        names_one_tool = isinstance(tool_choice, dict)
        is_whole_and_auto = "message" in choice and tool_choice == "auto"
        ends_in_calls = choice["finish_reason"] == "stop" or is_whole_and_auto
        if has_tool_calls and ends_in_calls and not names_one_tool:
            choice["finish_reason"] = "tool_calls"

        if self._chat.get("include_reasoning") is False:  # these two would give it away
            choice["logprobs"] = None
            choice["token_ids"] = None

    async def _call(self, **fields: object) -> JsonObject:
        own_fields = to_json(fields).removeprefix(b"{")
        return await self._post(b", ".join([self._repeated_fields, own_fields]))


async def _in_batches(outputs: AsyncGenerator[JsonObject]) -> AsyncGenerator[list[JsonObject]]:
    """Read ahead, and each time yield all the outputs that have arrived."""
    arrived: list[JsonObject] = []
    has_news = asyncio.Event()

    async def read() -> None:
        async for output in outputs:
            arrived.append(output)
            has_news.set()

    # Not a TaskGroup: if the reader failed during a yield, that would cancel our consumer.
    reader = asyncio.create_task(read())
    reader.add_done_callback(lambda _: has_news.set())
    try:
        while arrived or not reader.done():
            await has_news.wait()
            has_news.clear()
            batch = arrived.copy()
            arrived.clear()
            yield batch
        reader.result()
    finally:
        reader.cancel()
        await asyncio.gather(reader, return_exceptions=True)


def _merged(outputs: list[JsonObject]) -> list[JsonObject]:
    """Join the outputs of each choice into one. They stay in the order of their last parts."""
    latest: dict[int | None, JsonObject] = {}  # by choice; None is the final output, with the usage
    for output in outputs:
        index = output["choices"][0]["index"] if output["choices"] else None
        earlier = latest.pop(index, None)
        if earlier:
            (old,) = earlier["choices"]
            (new,) = output["choices"]
            new["token_ids"] = old["token_ids"] + new["token_ids"]
            if new["logprobs"]:
                new["logprobs"]["content"] = old["logprobs"]["content"] + new["logprobs"]["content"]
        latest[index] = output
    return list(latest.values())


def _without_nulls(fields: JsonObject) -> JsonObject:
    """Drop nulls and empty lists, which a client that adds deltas up would take for new values."""

    def clean(value: object) -> object:
        if isinstance(value, list):
            return [clean(item) for item in value]
        if isinstance(value, dict):
            return _without_nulls(value)
        return value

    return {name: clean(value) for name, value in fields.items() if value not in (None, [])}
