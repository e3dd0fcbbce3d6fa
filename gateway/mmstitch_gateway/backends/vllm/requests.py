"""What vLLM is told of a request, and which conversation the request belongs to."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from mmstitch.types.prompt import Chat, ImagePart, Message, Prompt, Sampling
from mmstitch.types.results import TokenizedPrompt
from mmstitch_gateway.backends.base import Body

_OPENING_TOKENS = 1024


def sampling_fields(sampling: Sampling) -> Body:
    fields = {name: value for name, value in vars(sampling).items() if value is not None}
    return fields | {"stop": list(sampling.stop)}


def chat_request(source: Prompt, namespace: str, fields: Mapping[str, Any]) -> Body:
    """The client's request, from which vLLM builds its sampling settings, grammar and parser.

    The prompt is ours to render, so only the messages' outline goes: parsers count earlier calls.
    """
    messages = source.messages if isinstance(source, Chat) else [Message("user")]
    salt = _digest(namespace, fields.get("cache_salt"))  # vLLM refuses some characters in it
    return {**fields, "messages": list(map(_outline, messages)), "cache_salt": salt}


def _outline(message: Message) -> Body:
    outline: Body = {"role": message.role, "content": ""}
    if message.role == "tool":
        outline["tool_call_id"] = message.tool_call_id or ""
    if message.role == "assistant" and message.tool_calls:
        outline["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": "{}"}}
            for call in message.tool_calls
        ]
    return outline


def conversation_key(
    source: Prompt, prompt: TokenizedPrompt, namespace: str, fields: Mapping[str, Any]
) -> str:
    """The same for each turn: the name that the client gave it, or else how it opens."""
    if named := fields.get("prompt_cache_key") or fields.get("session_id"):
        return _digest(namespace, named)
    hashes = [image.sha256 for image in prompt.images]
    if not isinstance(source, Chat):
        return _digest(namespace, hashes[:1] or prompt.token_ids[:_OPENING_TOKENS])
    opening = []
    for message in source.messages:
        opening += [hashes[p.index] if isinstance(p, ImagePart) else p for p in message.parts]
        if message.role == "user":
            break
    return _digest(namespace, opening)


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
