"""The request that vLLM renders, and the key that keeps a conversation on one server."""

import hashlib
import json

from mmstitch.errors import InvalidRequestError
from mmstitch.types.prompt import Chat, ImagePart, Message, MessagePart, Sampling, VideoPart
from mmstitch.types.results import TokenizedPrompt
from mmstitch_gateway.backends.request import GenerationRequest
from mmstitch_gateway.json_object import JsonObject

_OPENING_TOKENS = 1024
_TRUNCATION_FIELD = "truncate_prompt_tokens"


def is_completion(request: GenerationRequest) -> bool:
    """Whether its fields are a completion request's. All others are rendered as chat requests."""
    return request.options.passthrough is not None and not isinstance(request.prompt, Chat)


def render_request(request: GenerationRequest) -> JsonObject:
    """The request from which vLLM builds its sampling parameters, grammar and parser.

    We render the prompt ourselves, so a chat's messages go without their content. They do go,
    because some tool parsers count the earlier calls.
    """
    options = request.options
    if options.passthrough is None:
        fields = _sampling_fields(options.sampling)
    else:
        fields = dict(options.passthrough)
    _refuse_truncation(fields.pop(_TRUNCATION_FIELD, None), len(request.tokenized.token_ids))
    if isinstance(request.prompt, Chat):
        fields["messages"] = [_without_content(message) for message in request.prompt.messages]
    elif not is_completion(request):
        fields["messages"] = [_without_content(Message("user"))]
    fields["stream"] = options.stream
    # The salt keeps tenants' prefix caches apart. It is hashed as vLLM refuses some characters.
    fields["cache_salt"] = _digest(request.namespace, fields.get("cache_salt"))
    return fields


def _refuse_truncation(limit: int | None, prompt_tokens: int) -> None:
    """A cut could go through an image. The limit -1 stands for the context, which it fits."""
    if limit is not None and 0 <= limit < prompt_tokens:
        raise InvalidRequestError(
            f"{_TRUNCATION_FIELD}: the prompt has {prompt_tokens} tokens, and a chat is never cut",
            _TRUNCATION_FIELD,
        )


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
    """A chat up to its first user message. Of a raw prompt, its first file or first tokens."""
    tokenized = request.tokenized
    if not isinstance(request.prompt, Chat):
        hashes = [placed.sha256 for placed in tokenized.media]
        return hashes[:1] or tokenized.token_ids[:_OPENING_TOKENS]
    opening = []
    for message in request.prompt.messages:
        opening += [_text_or_hash(part, tokenized) for part in message.parts]
        if message.role == "user":
            break
    return opening


def _text_or_hash(part: MessagePart, tokenized: TokenizedPrompt) -> str | None:
    if isinstance(part, ImagePart):
        return tokenized.images[part.index].sha256
    if isinstance(part, VideoPart):
        return tokenized.videos[part.index].sha256
    return part if isinstance(part, str) else part.name


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
