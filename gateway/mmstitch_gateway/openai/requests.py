"""From a request body to a chat, its images and its sampling settings."""

from dataclasses import dataclass

from pydantic import ValidationError

from mmstitch.errors import InvalidRequestError, first_problem
from mmstitch.images.intake import image_label, naming
from mmstitch.prompt import Chat, Image, ImagePart, Message, Sampling, ToolCall
from mmstitch.wire.prompts import parse_json_object
from mmstitch_gateway.openai import schema
from mmstitch_gateway.openai.image_urls import parse_image_url


@dataclass(frozen=True)
class Completion:
    chat: Chat
    images: list[Image]
    sampling: Sampling


def parse_completion(body: bytes) -> Completion:
    try:
        request = schema.ChatRequest.model_validate_json(body)
    except ValidationError as error:
        field, problem = first_problem(error)
        raise InvalidRequestError(f"{field or 'the body'}: {problem}") from None
    for name, value in (request.model_extra or {}).items():
        if not (value is None or name in schema.IGNORED or value in schema.NEUTRAL.get(name, ())):
            raise InvalidRequestError(f"{name}: this field, or this value of it, is not supported")

    images: list[Image] = []
    messages = [_message(message, images) for message in request.messages]
    chat = Chat(messages, template_arguments=request.chat_template_kwargs or {})
    limit = request.max_completion_tokens
    sampling = Sampling(
        request.max_tokens if limit is None else limit,
        request.temperature,
        request.top_p,
        request.seed,
        [request.stop] if isinstance(request.stop, str) else request.stop or (),
    )
    return Completion(chat, images, sampling)


def _message(message: schema.Message, images: list[Image]) -> Message:
    """Appends the message's images to `images`."""

    def convert(part: schema.TextPart | schema.ImageUrlPart) -> str | ImagePart:
        if isinstance(part, schema.TextPart):
            return part.text
        with naming(image_label(len(images))):
            images.append(parse_image_url(part.image_url.url))
        return ImagePart(len(images) - 1)

    content = message.content or ""
    calls = [
        ToolCall(c.id, c.function.name, parse_json_object(c.function.arguments, "arguments"))
        for c in message.tool_calls or ()
    ]
    return Message(
        message.role,
        content if isinstance(content, str) else list(map(convert, content)),
        calls,
        message.tool_call_id,
        message.name,
    )
