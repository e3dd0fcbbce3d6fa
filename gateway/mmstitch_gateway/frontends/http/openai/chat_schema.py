"""The schema of a chat completion request. What we cannot honour is refused, never dropped."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from mmstitch_gateway.frontends.http.openai.sampling import (
    NEEDS_VLLM,
    NEVER_FORWARDED,
    SamplingFields,
)
from mmstitch_gateway.frontends.http.schema import (
    CheckedObject,
    RefusedFields,
    StringOrList,
    implied_type,
)
from mmstitch_gateway.frontends.http.video_kwargs import MediaIoKwargs

# Keys that bring media. On the wrong kind of part, or on a message, it would be lost in silence.
_MEDIA_KEYS = (
    "audio",
    "audio_embeds",
    "audio_url",
    "image",
    "image_embeds",
    "image_url",
    "images",
    "input_audio",
    "prompt_embeds",
    "video",
    "video_embeds",
    "video_url",
)
# Qwen's own examples size an image with these.
_RESIZING_KEYS = ("max_pixels", "min_pixels", "resized_height", "resized_width")
# And they sample, size or cut a video with these too.
_VIDEO_OPTION_KEYS = (
    "fps",
    "max_frames",
    "min_frames",
    "nframes",
    "num_frames",
    "total_pixels",
    "video_end",
    "video_start",
)


class _Part(CheckedObject):
    """A part of a message's content. Keys that libraries add, such as `id`, are ignored."""

    refused: ClassVar[RefusedFields] = dict.fromkeys(_MEDIA_KEYS + _RESIZING_KEYS, ())


class TextPart(_Part):
    """Text in a message's content. Without text, it is left out."""

    type: Literal["text", "input_text", "output_text"]
    text: str | None


class RefusalPart(_Part):
    """A refusal in an earlier assistant message. The template gets it as ordinary text."""

    type: Literal["refusal"]
    text: str | None = Field(alias="refusal")


class ThinkingPart(_Part):
    """An earlier turn's thinking. As in vLLM, the template gets it as ordinary text."""

    type: Literal["thinking"]
    text: str = Field(alias="thinking")


class ToolReferencePart(_Part):
    """A tool that a search has found."""

    type: Literal["tool_reference"]
    name: str


class ImageUrl(_Part):
    """Where an image is: a data URL, an http(s) URL, or sha256:<hex>."""

    url: str | None = None


def _wrap_bare_url(value: Any) -> Any:
    """Several clients send the URL without the object around it."""
    return {"url": value} if isinstance(value, str) else value


class ImageUrlPart(_Part):
    """An image in a message's content. Its `uuid` is the caller's own name for it."""

    refused: ClassVar[RefusedFields] = {key: () for key in _Part.refused if key != "image_url"}

    type: Literal["image_url", "input_image"]
    image_url: Annotated[ImageUrl | None, BeforeValidator(_wrap_bare_url)] = None
    uuid: str | None = Field(None, coerce_numbers_to_str=True)

    @property
    def url(self) -> str:
        return (self.image_url and self.image_url.url) or ""

    @model_validator(mode="after")
    def _require_url_or_uuid(self) -> Self:
        if not (self.url or self.uuid):
            raise ValueError("an image needs a url, or the uuid of one that was sent before")
        return self


class VideoUrl(_Part):
    """Where a video is: a data URL, an http(s) URL, or sha256:<hex>."""

    refused: ClassVar[RefusedFields] = {**_Part.refused, **dict.fromkeys(_VIDEO_OPTION_KEYS, ())}

    url: str | None = None


class VideoUrlPart(_Part):
    """A video in a message's content. Its `uuid` is the caller's own name for it."""

    refused: ClassVar[RefusedFields] = {key: () for key in VideoUrl.refused if key != "video_url"}

    type: Literal["video_url"]
    video_url: Annotated[VideoUrl | None, BeforeValidator(_wrap_bare_url)] = None
    uuid: str | None = Field(None, coerce_numbers_to_str=True)

    @property
    def url(self) -> str:
        return (self.video_url and self.video_url.url) or ""

    @model_validator(mode="after")
    def _require_url_or_uuid(self) -> Self:
        if not (self.url or self.uuid):
            raise ValueError("a video needs a url, or the uuid of one that was sent before")
        return self


def _with_type(part: Any) -> Any:
    """A bare string is text, and an image or a video may come without its type."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict) and part.get("type") is None and (implied := implied_type(part)):
        return part | {"type": implied}
    return part


ContentPart = Annotated[
    TextPart | RefusalPart | ThinkingPart | ToolReferencePart | ImageUrlPart | VideoUrlPart,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


MessageContent = StringOrList[ContentPart]


class ChatFunctionCall(BaseModel):
    """The function that a tool call names, and its arguments."""

    name: str
    arguments: Any = None


class ChatToolCall(BaseModel):
    """A tool call in an earlier assistant message."""

    id: str | None = None
    type: Literal["function"] | None = None
    function: ChatFunctionCall


class ChatMessage(CheckedObject):
    """One of a request's `messages`. Keys that libraries add, such as `timestamp`, are ignored."""

    refused: ClassVar[RefusedFields] = {
        **dict.fromkeys(_MEDIA_KEYS, ([],)),
        "function_call": (),
        "parts": (),
        "prefix": (False,),
        "task": (),
        "tools": ([],),
    }

    role: str
    content: MessageContent | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's newer name for it
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None


def _require_function(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool stays a dict, because the order of its keys shows in the prompt."""
    if tool.get("type", "function") != "function" or not isinstance(tool.get("function"), dict):
        raise ValueError("only function tools are supported")
    return tool


def _refuse_strict(tool: dict[str, Any]) -> dict[str, Any]:
    if tool["function"].get("strict"):
        raise ValueError("strict needs --backend vllm, which can hold a call to its schema")
    return tool


Tool = Annotated[dict[str, Any], AfterValidator(_require_function)]


# vLLM's fields that shape the prompt, which we render ourselves.
SHAPES_THE_PROMPT: RefusedFields = {
    "chat_template": (),
    "documents": ([],),
}


class ChatPrompt(CheckedObject):
    """The fields of a request that make its prompt."""

    refused = SHAPES_THE_PROMPT

    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Tool] | None = None
    tool_choice: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    media_io_kwargs: MediaIoKwargs | None = None
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class ChatRequest(ChatPrompt, SamplingFields):
    """A request to vLLM, which judges the fields that we do not know."""

    refused: ClassVar[RefusedFields] = {
        **SHAPES_THE_PROMPT,
        **NEVER_FORWARDED,
        "echo": (False,),
        "return_prompt_text": (False,),
    }

    max_completion_tokens: int | None = None


class PlainChatRequest(ChatRequest):
    """A request to a backend that writes text, and does no more."""

    refused: ClassVar[RefusedFields] = {
        **ChatRequest.refused,
        **NEEDS_VLLM,
        "functions": ([],),
        "include_reasoning": (True,),
        "logprobs": (False,),
        "modalities": (["text"],),
        "top_logprobs": (0,),
        "truncate_prompt_tokens": (-1,),
    }

    tools: list[Annotated[Tool, AfterValidator(_refuse_strict)]] | None = None
    tool_choice: Literal["auto", "none"] | None = None
