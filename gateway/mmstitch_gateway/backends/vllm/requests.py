"""The chat request that vLLM renders, and the key that keeps a conversation on one server."""

import hashlib
import json

from mmstitch.types.prompt import Chat, ImagePart, Message, Sampling
from mmstitch_gateway.backends.request import GenerationRequest
from mmstitch_gateway.json_object import JsonObject

_OPENING_TOKENS = 1024


def chat_request(request: GenerationRequest) -> JsonObject:
    """The request from which vLLM builds its sampling parameters, grammar and parser.

    We render the prompt ourselves, so the messages go without their content. They do go, because
    some tool parsers count the earlier calls.
    """
    options = request.options
    if options.passthrough is None:
        chat = _sampling_fields(options.sampling)
    else:
        chat = dict(options.passthrough)
    messages = request.prompt.messages if isinstance(request.prompt, Chat) else [Message("user")]
    chat["messages"] = [_without_content(message) for message in messages]
    chat["stream"] = options.stream
    # The salt keeps tenants' prefix caches apart. It is hashed as vLLM refuses some characters.
    chat["cache_salt"] = _digest(request.namespace, chat.get("cache_salt"))
    return chat


def _sampling_fields(sampling: Sampling) -> JsonObject:
    fields = {name: value for name, value in vars(sampling).items() if value is not None}
    return fields | {"stop": list(sampling.stop)}


def _without_content(message: Message) -> JsonObject:
    outline: JsonObject = {"role": message.role, "content": ""}
    if message.role == "tool":
        outline["tool_call_id"] = message.tool_call_id or ""
    if message.role == "assistant" and message.tool_calls:
        outline["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": "{}"}}
            for call in message.tool_calls
        ]
    return outline


def conversation_key(request: GenerationRequest) -> str:
    """A key that is the same for each turn: the client's name for it, or else how it opens."""
    fields = request.options.passthrough or {}
    name = fields.get("prompt_cache_key") or fields.get("session_id")
    return _digest(request.namespace, name or _opening(request))


def _opening(request: GenerationRequest) -> object:
    """A chat up to its first user message. Of a raw prompt, its first image or first tokens."""
    hashes = [image.sha256 for image in request.tokenized.images]
    if not isinstance(request.prompt, Chat):
        return hashes[:1] or request.tokenized.token_ids[:_OPENING_TOKENS]
    opening = []
    for message in request.prompt.messages:
        for part in message.parts:
            opening.append(hashes[part.index] if isinstance(part, ImagePart) else part)
        if message.role == "user":
            break
    return opening


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
