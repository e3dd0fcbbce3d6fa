"""Rewrites a chat that has `developer` turns, for a template that knows only `system`.

`developer` is OpenAI's newer name for it. Agents send such turns anywhere in a chat, and some
templates take a system turn only at the start, so vLLM merges them all into one. We do the same.
"""

from collections.abc import Sequence
from dataclasses import replace

from mmstitch.types.prompt import Chat, Message

_INSTRUCTION_ROLES = ("system", "developer")


def without_developer_role(chat: Chat) -> Chat:
    if not any(message.role == "developer" for message in chat.messages):
        return chat
    instructions = [message for message in chat.messages if message.role in _INSTRUCTION_ROLES]
    others = [message for message in chat.messages if message.role not in _INSTRUCTION_ROLES]
    if len(instructions) == 1 and chat.messages[0] is instructions[0]:
        system = replace(instructions[0], role="system")
    else:
        system = _merged(instructions)
    return replace(chat, messages=[system, *others])


def _merged(messages: Sequence[Message]) -> Message:
    """One system turn: any media, and then the texts, with a blank line between turns."""
    media = [part for m in messages for part in m.parts if not isinstance(part, str)]
    texts = ["\n".join(part for part in m.parts if isinstance(part, str)) for m in messages]
    text = "\n\n".join(filter(None, texts))
    return Message("system", [*media, text] if media else text)
