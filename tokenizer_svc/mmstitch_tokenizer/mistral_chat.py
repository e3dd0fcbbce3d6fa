"""Tokenizes a conversation with mistral-common, for a checkpoint in Mistral's own layout.

There is no template. The library writes the control tokens as IDs, so one that a message spells
stays plain text.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmstitch.errors import InvalidRequestError
from mmstitch.models.mistral_layout import MistralCheckpoint
from mmstitch.models.tekken import load_mistral_tokenizer
from mmstitch.types.prompt import Chat, Message, MessagePart, ToolCall
from mmstitch_tokenizer.tool_references import with_tool_names_as_text

_CALL_ID_LENGTH = 9  # the format's. vLLM keeps the end of a longer ID, and so do we.
_FIRST_VERSION_WITH_EFFORT = 15


class MistralChat:
    """Mistral's chat format, in the version that the checkpoint's tekken.json names."""

    def __init__(self, checkpoint: MistralCheckpoint, image_token: int) -> None:
        self._tokenizer = load_mistral_tokenizer(checkpoint)
        from mistral_common.protocol.instruct.request import ChatCompletionRequest
        from mistral_common.tokens.tokenizers.image import ImageEncoding

        self._parse_request: Any = ChatCompletionRequest.from_openai
        instruct = self._tokenizer.instruct_tokenizer
        # Its own image encoder would open and resize the file. We need only the image's place.
        placeholder = ImageEncoding(tokens=[image_token], image=np.empty(0))
        instruct.image_encoder = lambda _: placeholder
        version = int(instruct.tokenizer.version.value.removeprefix("v"))
        self._takes_effort = version >= _FIRST_VERSION_WITH_EFFORT

    def encode(self, chat: Chat) -> list[int]:
        """The prompt's IDs, with one image token for each image, in the chat's order."""
        if not chat.messages:
            raise InvalidRequestError("the chat has no messages")
        if chat.continue_final_message and chat.messages[-1].role != "assistant":
            raise InvalidRequestError("this model can continue only an assistant's message")
        messages = list(map(_openai_message, chat.messages))
        try:
            tools = list(map(_openai_tool, chat.tools)) or None
            request = self._parse_request(messages, tools, **self._settings(chat))
            if chat.continue_final_message:
                request.messages[-1].prefix = True
            return list(self._tokenizer.encode_chat_completion(request).tokens)
        except Exception as error:  # it refuses with its own errors, pydantic's and assertions
            raise InvalidRequestError(f"mistral-common refused the chat: {error}"[:600]) from None

    def _settings(self, chat: Chat) -> dict[str, Any]:
        effort = chat.template_arguments.get("reasoning_effort")
        return {"reasoning_effort": effort} if effort and self._takes_effort else {}


def _openai_message(message: Message) -> dict[str, Any]:
    message = with_tool_names_as_text(message)
    is_all_text = all(isinstance(part, str) for part in message.parts)
    # Newer formats may put tool results in another order, and the images would not follow.
    if message.role != "user" and not is_all_text:
        raise InvalidRequestError(f"this model takes no images in {message.role} messages")
    content = message.content
    fields: dict[str, Any] = {
        "role": message.role,
        "content": content if isinstance(content, str) else list(map(_openai_part, content)),
    }
    if message.role == "tool":
        fields["tool_call_id"] = (message.tool_call_id or "")[-_CALL_ID_LENGTH:]
        fields["name"] = message.name
    if message.role == "assistant":
        fields["tool_calls"] = list(map(_openai_call, message.tool_calls)) or None
        fields["reasoning"] = message.reasoning or None
    return fields


def _openai_part(part: MessagePart) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": "data:,"}}


def _openai_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(dict(call.arguments))}
    return {"id": call.id[-_CALL_ID_LENGTH:], "type": "function", "function": function}


def _openai_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Only the keys that reach the prompt. Older releases of the library refuse any other."""
    given = tool["function"]
    function = {
        "name": given.get("name"),
        "description": given.get("description") or "",
        "parameters": given.get("parameters") or {},
    }
    return {"type": "function", "function": function}
