"""Turns a chat completion request into the core's types.

The Messages and Responses APIs come through here too: as vLLM does, they first translate their
requests into chat requests.
"""

from collections.abc import Mapping
from contextlib import suppress

from mmstitch.errors import InvalidRequestError
from mmstitch.media.intake import prefix_errors
from mmstitch.types.prompt import Chat, Message, MessagePart, ToolCall, ToolReference
from mmstitch.wire.prompts import parse_json_object
from mmstitch_gateway.backends.base import BackendCapabilities
from mmstitch_gateway.backends.request import GenerationOptions
from mmstitch_gateway.frontends.http.endpoint import RequestParser
from mmstitch_gateway.frontends.http.generation import (
    GenerationEndpoint,
    ParsedGeneration,
    ReplyFormat,
)
from mmstitch_gateway.frontends.http.media_fields import MediaFields
from mmstitch_gateway.frontends.http.openai import chat_schema as schema
from mmstitch_gateway.frontends.http.openai.chat_replies import ChatReply
from mmstitch_gateway.frontends.http.schema import parse_body, parse_fields
from mmstitch_gateway.frontends.http.served_model import ServedModel
from mmstitch_gateway.frontends.http.surrogates import replace_lone_surrogates
from mmstitch_gateway.frontends.http.video_kwargs import VideoKwargs
from mmstitch_gateway.json_object import JsonObject, without_none

# Claude Code opens its system prompt with this line. It differs in each request, so it would spoil
# the prefix cache, and vLLM drops it.
BILLING_HEADER = "x-anthropic-billing-header"
_NOT_FORWARDED = {"messages", "mm_processor_kwargs", "media_io_kwargs"}


class ChatEndpoint(GenerationEndpoint):
    """POST /v1/chat/completions."""

    async def _parser(self) -> RequestParser[ParsedGeneration]:
        return _parse


def _parse(body: bytes, model: ServedModel) -> ParsedGeneration:
    request = parse_body(_schema_for(model), body)
    reply = ChatReply(
        model.name_in_reply(request.model),
        include_usage=request.includes_usage,
        return_token_ids=bool(request.extra("return_token_ids")),
    )
    return _generation(request, model, reply)


def parse_translated(
    fields: JsonObject, names: Mapping[str, str], model: ServedModel, reply: ReplyFormat
) -> ParsedGeneration:
    """Parse the chat request that another API made. `names` maps its fields back, for errors."""
    return _generation(parse_fields(_schema_for(model), fields, names), model, reply)


def _schema_for(model: ServedModel) -> type[schema.ChatRequest]:
    return schema.ChatRequest if model.capabilities.passthrough_fields else schema.PlainChatRequest


def _generation(
    request: schema.ChatRequest, model: ServedModel, reply: ReplyFormat
) -> ParsedGeneration:
    capabilities = model.capabilities
    chat, media = chat_and_media(request, capabilities)
    max_tokens = request.max_completion_tokens
    if max_tokens is None:
        max_tokens = request.max_tokens
    fields = request.model_dump(exclude=_NOT_FORWARDED, exclude_unset=True)
    options = GenerationOptions(
        # Some models mark their tool calls with special tokens.
        sampling=request.sampling(max_tokens, skips_special_by_default=not chat.tools),
        stream=bool(request.stream),
        model=request.model if capabilities.model_names else None,
        parse_output=True,
        passthrough=without_none(fields) if capabilities.passthrough_fields else None,
    )
    return ParsedGeneration(prompt=chat, media=media, options=options, reply=reply)


def chat_and_media(
    request: schema.ChatPrompt, capabilities: BackendCapabilities
) -> tuple[Chat, MediaFields]:
    """The chat, and the images and videos that it refers to by index."""
    video_kwargs = request.media_io_kwargs.video if request.media_io_kwargs else None
    media = MediaFields(
        processor_kwargs=request.mm_processor_kwargs, video_kwargs=video_kwargs or VideoKwargs()
    )
    messages = []
    for index, message in enumerate(request.messages):
        with prefix_errors(f"messages.{index}"):
            messages.append(_message(message, media))
    chat = Chat(
        messages=messages,
        tools=_tools(request, capabilities),
        template_arguments=effort_arguments(
            request.reasoning_effort, request.chat_template_kwargs or {}
        ),
        add_generation_prompt=request.add_generation_prompt is not False,
        continue_final_message=bool(request.continue_final_message),
        add_special_tokens=bool(request.add_special_tokens),
    )
    return chat, media


def _message(message: schema.ChatMessage, media: MediaFields) -> Message:
    reasoning = message.reasoning or message.reasoning_content
    return Message(
        role=message.role,
        content=_content(message, media),
        tool_calls=[_tool_call(call) for call in message.tool_calls or ()],
        tool_call_id=message.tool_call_id if message.role == "tool" else None,
        name=message.name,
        reasoning=reasoning if message.role == "assistant" else None,
    )


def _content(message: schema.ChatMessage, media: MediaFields) -> str | list[MessagePart]:
    """A message's content. Its images and videos are added to `media`."""

    def shown(text: str | None) -> str | None:
        if text and message.role == "system" and text.startswith(BILLING_HEADER):
            return text.partition("\n")[2] or None
        return text

    content = message.content or message.refusal or ""
    if isinstance(content, str):
        return shown(content) or ""
    parts: list[MessagePart] = []
    for part in content:
        if isinstance(part, schema.ImageUrlPart):
            parts.append(media.add_image(part.url, part.uuid))
        elif isinstance(part, schema.VideoUrlPart):
            parts.append(media.add_video(part.url, part.uuid))
        elif isinstance(part, schema.ToolReferencePart):
            parts.append(ToolReference(part.name))
        elif (text := shown(part.text)) is not None:
            parts.append(text)
    if message.role == "tool" and all(isinstance(part, str) for part in parts):
        return "\n".join(map(str, parts))  # as in vLLM: many templates take a result as one string
    return parts or ""


def _tool_call(call: schema.ChatToolCall) -> ToolCall:
    """Templates take the arguments as an object. OpenAI's API has them as its text.

    Anything else, such as text that was cut off, counts as no arguments. It stays in the
    conversation's history, so refusing it would fail every later turn.
    """
    arguments = call.function.arguments
    if isinstance(arguments, str):
        text = replace_lone_surrogates(arguments.encode()).decode()
        with suppress(InvalidRequestError):
            arguments = parse_json_object(text, "a tool call's arguments")
    if not isinstance(arguments, dict):
        arguments = {}
    return ToolCall(call.id or "", call.function.name, arguments)


def _tools(request: schema.ChatPrompt, capabilities: BackendCapabilities) -> list[JsonObject]:
    """The tools that the prompt shows to the model."""
    tools = request.tools or []
    if capabilities.tool_calls:  # even if tool_choice is "none", which keeps the prefix the same
        return [_as_vllm_shows(tool) for tool in tools]
    if request.tool_choice == "none":
        return []  # this backend cannot stop a model from calling a tool that it has been shown
    return tools


def _as_vllm_shows(tool: JsonObject) -> JsonObject:
    """Templates print a tool as JSON, and vLLM's chat route gives them these keys in this order."""
    given = tool["function"]
    function = {name: given.get(name) for name in ("name", "description", "parameters")}
    defer_loading = given.get("defer_loading")
    if defer_loading is None:
        defer_loading = tool.get("defer_loading")
    function |= without_none({"strict": given.get("strict"), "defer_loading": defer_loading})
    shown = {"type": "function", "function": function, "defer_loading": tool.get("defer_loading")}
    return without_none(shown)


def effort_arguments(effort: str | None, arguments: JsonObject) -> JsonObject:
    """Template arguments, with the effort under the names that vLLM and its parsers use."""
    if not effort:
        return arguments
    return {"enable_thinking": effort != "none", **arguments, "reasoning_effort": effort}
