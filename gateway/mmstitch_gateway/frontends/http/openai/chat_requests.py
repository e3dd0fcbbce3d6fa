"""Parses the body of POST /v1/chat/completions into the core's types."""

import re
from contextlib import suppress

from pydantic import ValidationError

from mmstitch.errors import InvalidRequestError, first_problem
from mmstitch.media.intake import prefix_errors
from mmstitch.types.prompt import Chat, ImagePart, Message, Sampling, ToolCall
from mmstitch.wire.prompts import parse_json_object
from mmstitch_gateway.backends.base import BackendCapabilities
from mmstitch_gateway.backends.request import GenerationOptions
from mmstitch_gateway.frontends.http.endpoint import ParsedRequest
from mmstitch_gateway.frontends.http.openai import chat_schema as schema
from mmstitch_gateway.frontends.http.openai.chat_replies import ChatReply
from mmstitch_gateway.frontends.http.surrogates import replace_lone_surrogates
from mmstitch_gateway.json_object import JsonObject

# pydantic puts a union's tags into an error's path, but they are not in the request.
_UNION_TAGS = re.compile(r"\.content\.list(?:(\.\d+)(?:\.\w+)?)?")
_MAX_FIELD_CHARACTERS = 200
# Claude Code opens its system prompt with this line. It differs in each request, so it would spoil
# the prefix cache, and vLLM drops it.
_BILLING_HEADER = "x-anthropic-billing-header"


def parse_chat_request(
    body: bytes, model_name: str, capabilities: BackendCapabilities
) -> ParsedRequest:
    """Raises InvalidRequestError for a wrong body, or one that needs more than the backend has."""
    request = _validate(replace_lone_surrogates(body), capabilities)
    chat, image_urls = _chat(request, capabilities)

    fields = _without_none(request.model_dump(exclude={"messages"}, exclude_unset=True))
    options = GenerationOptions(
        sampling=_sampling(request, has_tools=bool(chat.tools)),
        stream=bool(request.stream),
        model=request.model if capabilities.model_names else None,
        parse_output=True,
        passthrough=fields if capabilities.passthrough_fields else None,
    )
    reply = ChatReply(
        options.model or model_name,
        include_usage=bool(request.stream_options and request.stream_options.include_usage),
        return_token_ids=bool(fields.get("return_token_ids")),
    )
    return ParsedRequest(prompt=chat, image_urls=image_urls, options=options, reply=reply)


def _validate(body: bytes, capabilities: BackendCapabilities) -> schema.ChatRequest:
    try:
        if capabilities.passthrough_fields:
            return schema.PassthroughChatRequest.model_validate_json(body)
        return schema.PlainChatRequest.model_validate_json(body)
    except ValidationError as error:
        path, problem = first_problem(error)
        path = _UNION_TAGS.sub(r".content\1", path)
        # An undeclared field is reported on the object that holds it, with its name in the context.
        context = error.errors(include_input=False)[0].get("ctx", {})
        names = [name for name in (path, context.get("field")) if name]
        field = ".".join(names)[:_MAX_FIELD_CHARACTERS]
        raise InvalidRequestError(f"{field or 'the body'}: {problem}", field or None) from None


def _chat(request: schema.ChatRequest, capabilities: BackendCapabilities) -> tuple[Chat, list[str]]:
    """The chat, and the URLs of the images that it refers to by index."""
    image_urls: list[str] = []
    messages = []
    for index, message in enumerate(request.messages):
        with prefix_errors(f"messages.{index}"):
            messages.append(_message(message, image_urls))
    chat = Chat(
        messages=messages,
        tools=_tools(request, capabilities),
        template_arguments=_template_arguments(request),
        add_generation_prompt=request.add_generation_prompt is not False,
        continue_final_message=bool(request.continue_final_message),
    )
    return chat, image_urls


def _message(message: schema.ChatMessage, image_urls: list[str]) -> Message:
    return Message(
        role=message.role,
        content=_content(message, image_urls),
        tool_calls=[_tool_call(call) for call in message.tool_calls or ()],
        tool_call_id=message.tool_call_id,
        name=message.name,
        reasoning=message.reasoning_content or message.reasoning,
    )


def _content(message: schema.ChatMessage, image_urls: list[str]) -> str | list[str | ImagePart]:
    """A message's content. The URLs of its images are appended to `image_urls`."""

    def shown(text: str | None) -> str | None:
        if text and message.role == "system" and text.startswith(_BILLING_HEADER):
            return text.partition("\n")[2] or None
        return text

    content = message.content or message.refusal or ""
    if isinstance(content, str):
        return shown(content) or ""
    parts: list[str | ImagePart] = []
    for part in content:
        if isinstance(part, schema.ImageUrlPart):
            parts.append(ImagePart(len(image_urls)))
            image_urls.append(part.image_url.url)
        elif (text := shown(part.text)) is not None:
            parts.append(text)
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


def _tools(request: schema.ChatRequest, capabilities: BackendCapabilities) -> list[JsonObject]:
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
    function |= _without_none({"strict": given.get("strict"), "defer_loading": defer_loading})
    shown = {"type": "function", "function": function, "defer_loading": tool.get("defer_loading")}
    return _without_none(shown)


def _template_arguments(request: schema.ChatRequest) -> JsonObject:
    arguments = request.chat_template_kwargs or {}
    effort = request.reasoning_effort
    if not effort:
        return arguments
    # vLLM passes the effort to the template under these names, and its parsers count on that.
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | arguments


def _sampling(request: schema.ChatRequest, *, has_tools: bool) -> Sampling:
    max_tokens = request.max_completion_tokens
    if max_tokens is None:
        max_tokens = request.max_tokens
    stop = request.stop or ()
    skip_special_tokens = request.skip_special_tokens
    if skip_special_tokens is None:
        skip_special_tokens = not has_tools  # some models mark their tool calls with them
    return Sampling(
        max_tokens=max_tokens,
        temperature=request.temperature,
        top_p=request.top_p,
        seed=request.seed,
        stop=[stop] if isinstance(stop, str) else stop,
        skip_special_tokens=skip_special_tokens,
    )


def _without_none(fields: JsonObject) -> JsonObject:
    return {name: value for name, value in fields.items() if value is not None}
