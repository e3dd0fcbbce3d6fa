"""From a request body to a chat, its images' URLs and its sampling settings."""

import re
from dataclasses import dataclass

from pydantic import ValidationError

from mmstitch.errors import InvalidRequestError, first_problem
from mmstitch.images.intake import naming
from mmstitch.prompt import Chat, ImagePart, Message, Sampling, ToolCall
from mmstitch.wire.prompts import parse_json_object
from mmstitch_gateway.openai import schema
from mmstitch_gateway.openai.errors import FieldError

_UNION_TAGS = re.compile(r"\.content\.list(?:(\.\d+)(?:\.\w+)?)?")


@dataclass(frozen=True)
class Completion:
    chat: Chat
    image_urls: list[str]
    sampling: Sampling
    stream: bool
    include_usage: bool


def parse_completion(body: bytes) -> Completion:
    try:
        request = schema.ChatRequest.model_validate_json(body)
    except ValidationError as error:
        field, problem = first_problem(error)
        extra = error.errors(include_input=False)[0].get("ctx", {}).get("field")
        # The tags that pydantic puts into a union's path are not in the request.
        field = ".".join(filter(None, [_UNION_TAGS.sub(r".content\1", field), extra]))
        raise (
            FieldError(field, problem) if field else InvalidRequestError(f"the body: {problem}")
        ) from None

    urls: list[str] = []
    messages = []
    for index, message in enumerate(request.messages):
        with naming(f"messages.{index}"):
            messages.append(_message(message, urls))
    effort = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
    arguments = effort | (request.chat_template_kwargs or {})
    # Nothing here could stop a model from calling a tool that it has been shown.
    tools = () if request.tool_choice == "none" else request.tools or ()
    chat = Chat(messages, tools, arguments, request.add_generation_prompt is not False)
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
    return Completion(chat, urls, sampling, bool(request.stream), bool(include_usage))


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
