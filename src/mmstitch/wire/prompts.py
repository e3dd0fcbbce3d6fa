"""Requests on the wire."""

import json
from typing import Any

from mmstitch.errors import InvalidRequestError
from mmstitch.types.layout import Size
from mmstitch.types.prompt import (
    Chat,
    Image,
    ImagePart,
    Message,
    MessagePart,
    Prompt,
    RawText,
    Sampling,
    TokenIds,
    ToolCall,
    ToolReference,
    VideoPart,
)
from mmstitch.v1 import gateway_pb2, image_pb2, prompt_pb2


def size_to_proto(size: Size) -> image_pb2.Size:
    return image_pb2.Size(width=size.width, height=size.height)


def size_from_proto(size: image_pb2.Size) -> Size:
    return Size(size.width, size.height)


def image_to_proto(image: Image) -> image_pb2.Image:
    size = None if image.size is None else size_to_proto(image.size)
    return image_pb2.Image(data=image.data or b"", sha256=image.sha256 or "", size=size)


def image_from_proto(image: image_pb2.Image) -> Image:
    size = size_from_proto(image.size) if image.HasField("size") else None
    return Image(data=image.data or None, sha256=image.sha256 or None, size=size)


def prompt_to_proto(prompt: Prompt) -> prompt_pb2.Prompt:
    try:
        match prompt:
            case RawText():
                return prompt_pb2.Prompt(text=prompt.text)
            case TokenIds():
                return prompt_pb2.Prompt(token_ids=prompt_pb2.TokenIds(ids=prompt.ids))
            case Chat():
                return prompt_pb2.Prompt(chat=_chat_to_proto(prompt))
    except UnicodeEncodeError:
        raise InvalidRequestError("the prompt holds half of a surrogate pair") from None
    except ValueError as error:
        raise InvalidRequestError(f"the prompt cannot be sent: {error}") from None


def prompt_from_proto(prompt: prompt_pb2.Prompt) -> Prompt:
    match prompt.WhichOneof("form"):
        case "text":
            return RawText(prompt.text)
        case "token_ids":
            return TokenIds(list(prompt.token_ids.ids))
        case "chat":
            return _chat_from_proto(prompt.chat)
    raise InvalidRequestError("the request has no prompt: set chat, text or token_ids")


def sampling_to_proto(sampling: Sampling) -> gateway_pb2.Sampling:
    return gateway_pb2.Sampling(
        max_tokens=sampling.max_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        seed=sampling.seed,
        stop=sampling.stop,
        skip_special_tokens=sampling.skip_special_tokens,
    )


def sampling_from_proto(sampling: gateway_pb2.Sampling) -> Sampling:
    given = {field.name: value for field, value in sampling.ListFields()}
    given["stop"] = tuple(sampling.stop)
    return Sampling(**given)


def parse_json_object(text: str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{what} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{what} is not a JSON object")
    return value


def _chat_to_proto(chat: Chat) -> prompt_pb2.Chat:
    return prompt_pb2.Chat(
        messages=map(_message_to_proto, chat.messages),
        tools_json=map(json.dumps, chat.tools),
        template_arguments_json=json.dumps(chat.template_arguments),
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        add_special_tokens=chat.add_special_tokens,
    )


def _chat_from_proto(chat: prompt_pb2.Chat) -> Chat:
    messages = [_message_from_proto(message) for message in chat.messages]
    tools = [parse_json_object(tool, "a tool definition") for tool in chat.tools_json]
    arguments = parse_json_object(chat.template_arguments_json, "template_arguments_json")
    is_set = chat.HasField("add_generation_prompt")
    return Chat(
        messages=messages,
        tools=tools,
        template_arguments=arguments,
        add_generation_prompt=chat.add_generation_prompt if is_set else True,
        continue_final_message=chat.continue_final_message,
        add_special_tokens=chat.add_special_tokens,
    )


def _message_to_proto(message: Message) -> prompt_pb2.Message:
    proto = prompt_pb2.Message(
        role=message.role,
        tool_call_id=message.tool_call_id or "",
        name=message.name or "",
        reasoning=message.reasoning or "",
    )
    if isinstance(message.content, str):
        proto.text = message.content
    else:
        for part in message.content:
            if isinstance(part, ImagePart):
                proto.parts.add(image_index=part.index)
            elif isinstance(part, VideoPart):
                proto.parts.add(video_index=part.index)
            elif isinstance(part, ToolReference):
                proto.parts.add(tool_reference=part.name)
            else:
                proto.parts.add(text=part)
    for call in message.tool_calls:
        proto.tool_calls.add(id=call.id, name=call.name, arguments_json=json.dumps(call.arguments))
    return proto


def _message_from_proto(message: prompt_pb2.Message) -> Message:
    if message.text and message.parts:
        raise InvalidRequestError("a message has text or parts, not both")
    parts = [_part_from_proto(part) for part in message.parts]
    calls = [
        ToolCall(call.id, call.name, parse_json_object(call.arguments_json, "arguments_json"))
        for call in message.tool_calls
    ]
    return Message(
        role=message.role,
        content=parts or message.text,
        tool_calls=tuple(calls),
        tool_call_id=message.tool_call_id or None,
        name=message.name or None,
        reasoning=message.reasoning or None,
    )


def _part_from_proto(part: prompt_pb2.ContentPart) -> MessagePart:
    match part.WhichOneof("part"):
        case "image_index":
            return ImagePart(part.image_index)
        case "video_index":
            return VideoPart(part.video_index)
        case "tool_reference":
            return ToolReference(part.tool_reference)
    return part.text
