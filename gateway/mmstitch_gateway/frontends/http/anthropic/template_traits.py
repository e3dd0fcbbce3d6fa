"""Finds out how the chat template takes two things that Messages requests ask for.

vLLM tries its template in the same two ways, and its prompt depends on what it finds.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from mmstitch.errors import InvalidRequestError
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.types.prompt import Chat, Message
from mmstitch_gateway.core.gateway import Gateway
from mmstitch_gateway.frontends.http.openai.chat_requests import effort_arguments

_THINKING_EFFORTS = ("low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    """What the model's chat template can do."""

    takes_later_system_turns: bool
    least_effort: str  # for a request that turns thinking off: "none", or else "low"


class TemplateProbe:
    """Asks a tokenizer for the traits when a request first needs them, and then keeps them."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._traits: TemplateTraits | None = None
        self._probing = asyncio.Lock()

    async def traits(self) -> TemplateTraits:
        async with self._probing:
            if self._traits is None:
                self._traits = await _probe(self._gateway)
        return self._traits


async def _probe(gateway: Gateway) -> TemplateTraits:
    two_system_turns = Chat(
        [Message(role, "t") for role in ("system", "user", "system", "user")],
        add_generation_prompt=False,
    )
    takes_later_system_turns = await _token_ids(gateway, two_system_turns) is not None

    async def with_effort(effort: str) -> Sequence[int] | None:
        chat = Chat([Message("user", "Hi")], template_arguments=effort_arguments(effort, {}))
        return await _token_ids(gateway, chat)

    unthinking = await with_effort("none")
    thinking = [await with_effort(effort) for effort in _THINKING_EFFORTS]
    can_turn_off = unthinking is not None and unthinking not in thinking
    return TemplateTraits(
        takes_later_system_turns=takes_later_system_turns,
        least_effort="none" if can_turn_off else "low",
    )


async def _token_ids(gateway: Gateway, chat: Chat) -> Sequence[int] | None:
    """None if the template refuses the chat."""
    try:
        tokenized = await gateway.tokenize(chat, [], Stopwatch())
    except InvalidRequestError:
        return None
    return tokenized.token_ids
