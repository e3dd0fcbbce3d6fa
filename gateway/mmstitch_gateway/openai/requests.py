"""From a request body to a chat, its images' URLs and its sampling settings."""

import re
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from mmstitch.errors import InvalidRequestError, first_problem
from mmstitch.media.intake import naming
from mmstitch.types.prompt import Chat, ImagePart, Message, Sampling, ToolCall
from mmstitch.wire.prompts import parse_json_object
from mmstitch_gateway.backends.base import ChatOptions
from mmstitch_gateway.openai import schema

_UNION_TAGS = re.compile(r"\.content\.list(?:(\.\d+)(?:\.\w+)?)?")


@dataclass(frozen=True)
class Completion:
    chat: Chat
    image_urls: list[str]
    options: ChatOptions
    include_usage: bool


def parse_completion(body: bytes, takes_all_fields: bool) -> Completion:
    kind = schema.FullChatRequest if takes_all_fields else schema.PlainChatRequest
    try:
        request = kind.model_validate_json(body)
    except ValidationError as error:
        field, problem = first_problem(error)
        extra = error.errors(include_input=False)[0].get("ctx", {}).get("field")
        # The tags that pydantic puts into a union's path are not in the request.
        field = ".".join(filter(None, [_UNION_TAGS.sub(r".content\1", field), extra]))[:200]
        raise InvalidRequestError(f"{field or 'the body'}: {problem}", field or None) from None

    urls: list[str] = []
    messages = []
    for index, message in enumerate(request.messages):
        with naming(f"messages.{index}"):
            messages.append(_message(message, urls))
    arguments = request.chat_template_kwargs or {}
    if effort := request.reasoning_effort:  # as vLLM passes it on, whose parsers count on that
        arguments = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | arguments
    tools = request.tools or []
    if takes_all_fields:
        tools = list(
            map(_as_vllm_shows, tools)
        )  # even with "none", which keeps the prefix the same
    elif request.tool_choice == "none":
        tools = []  # nothing here could stop a model from calling a tool that it has been shown
    opens_turn = request.add_generation_prompt is not False
    chat = Chat(messages, tools, arguments, opens_turn, bool(request.continue_final_message))
    limit = request.max_completion_tokens
    sampling = Sampling(
        request.max_tokens if limit is None else limit,
        request.temperature,
        request.top_p,
        request.seed,
        [request.stop] if request.stop and isinstance(request.stop, str) else request.stop or (),
        not tools if request.skip_special_tokens is None else request.skip_special_tokens,
    )
    include_usage = request.stream_options and request.stream_options.include_usage
    fields = _if_set(request.model_dump(exclude={"messages"}, exclude_unset=True))
    options = ChatOptions(sampling, bool(request.stream), fields)
    return Completion(chat, urls, options, bool(include_usage))


def _as_vllm_shows(tool: dict[str, Any]) -> dict[str, Any]:
    """Templates print a tool as JSON, and vLLM's chat route gives them these keys in this order."""
    given = tool["function"]
    deferred = {"defer_loading": tool.get("defer_loading")}
    optional = {"strict": given.get("strict")} | deferred
    if given.get("defer_loading") is not None:
        optional["defer_loading"] = given["defer_loading"]
    function = {name: given.get(name) for name in ("name", "description", "parameters")}
    return {"type": "function", "function": function | _if_set(optional)} | _if_set(deferred)


def _if_set(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _message(message: schema.Message, urls: list[str]) -> Message:
    """Appends the message's images to `urls`."""

    def convert(part: schema.Part) -> str | ImagePart:
        if not isinstance(part, schema.ImageUrlPart):
            return part.text
        urls.append(part.image_url.url)
        return ImagePart(len(urls) - 1)

    content = message.content or message.refusal or ""
    return Message(
        message.role,
        content if isinstance(content, str) else list(map(convert, content)),
        list(map(_tool_call, message.tool_calls or ())),
        message.tool_call_id,
        message.name,
        message.reasoning_content or message.reasoning,
    )


def _tool_call(call: schema.ToolCall) -> ToolCall:
    # Templates take the arguments as an object. OpenAI's API has them as its text.
    arguments = call.function.arguments
    if isinstance(arguments, str):
        arguments = parse_json_object(arguments, "a tool call's arguments")
    return ToolCall(call.id, call.function.name, arguments)
