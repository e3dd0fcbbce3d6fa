"""The schema of a chat completion request. What we cannot honour is refused, never dropped."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)
from pydantic_core import PydanticCustomError


class _CheckedObject(BaseModel):
    """An object that refuses an undeclared field by name, unless it is null or listed here."""

    model_config = ConfigDict(extra="allow")

    # Fields that cannot change the answer.
    ignored: ClassVar[Collection[str]] = ("cache_control", "prompt_cache_breakpoint")
    # Fields that we do not honour, with the values that ask for nothing. Clients often send those.
    neutral: ClassVar[Mapping[str, Sequence[Any]]] = {}
    # Whether a field that is in neither list is let through.
    passes_through: ClassVar[bool] = False

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            allowed = self.neutral.get(name, ())
            if value is None or name in self.ignored or value in allowed:
                continue
            if self.passes_through and name not in self.neutral:
                continue
            listed = " or ".join(map(json.dumps, allowed))
            problem = f"only {listed} is supported" if allowed else "not supported"
            raise PydanticCustomError(
                "unsupported", "{problem}", {"problem": problem, "field": name}
            )
        return self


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


class _Part(_CheckedObject):
    """A part of a message's content. Keys that libraries add, such as `id`, are ignored."""

    passes_through = True
    neutral = dict.fromkeys(_MEDIA_KEYS + _RESIZING_KEYS, ())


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


class ImageUrl(_Part):
    """Where an image is: a data URL, an http(s) URL, or sha256:<hex>."""

    url: str


def _wrap_bare_url(value: Any) -> Any:
    """Several clients send the URL without the object around it."""
    return {"url": value} if isinstance(value, str) else value


class ImageUrlPart(_Part):
    """An image in a message's content."""

    type: Literal["image_url", "input_image"]
    image_url: Annotated[ImageUrl, BeforeValidator(_wrap_bare_url)]


def _with_type(part: Any) -> Any:
    """A bare string is text, and an image may come without its type."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict) and part.get("type") is None and "image_url" in part:
        return part | {"type": "image_url"}
    return part


ContentPart = Annotated[
    TextPart | RefusalPart | ThinkingPart | ImageUrlPart,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


def _string_or_list(value: Any) -> str:
    """Without this, a fault in one item would be reported as "not a string"."""
    return "string" if isinstance(value, str) else "list"


MessageContent = Annotated[
    Annotated[str, Tag("string")] | Annotated[list[ContentPart], Tag("list")],
    Discriminator(_string_or_list),
]


class ChatFunctionCall(BaseModel):
    """The function that a tool call names, and its arguments."""

    name: str
    arguments: Any = None


class ChatToolCall(BaseModel):
    """A tool call in an earlier assistant message."""

    id: str | None = None
    type: Literal["function"] | None = None
    function: ChatFunctionCall


class ChatMessage(_CheckedObject):
    """One of a request's `messages`. Keys that libraries add, such as `timestamp`, are ignored."""

    passes_through = True
    neutral = {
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


class StreamOptions(BaseModel):
    """A request's `stream_options`."""

    model_config = ConfigDict(extra="allow")

    include_usage: bool | None = None


class ChatRequest(_CheckedObject):
    """The fields of a request that every backend takes."""

    model: str | None = None
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Tool] | None = None
    tool_choice: Any = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    skip_special_tokens: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class PlainChatRequest(ChatRequest):
    """A request to a backend that writes text, and does no more."""

    ignored = (
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    )
    neutral = {
        "frequency_penalty": (0,),
        "logit_bias": ({},),
        "logprobs": (False,),
        "modalities": (["text"],),
        "n": (1,),
        "parallel_tool_calls": (True, False),  # no reply has parsed calls
        "presence_penalty": (0,),
        "response_format": ({"type": "text"},),
        "top_logprobs": (0,),
    }

    tools: list[Annotated[Tool, AfterValidator(_refuse_strict)]] | None = None
    tool_choice: Literal["auto", "none"] | None = None


class PassthroughChatRequest(ChatRequest):
    """A request to vLLM, which judges the fields that we do not know.

    Refused are its fields that shape the prompt, which we render, and those that we set ourselves.
    """

    passes_through = True
    neutral = {
        "add_special_tokens": (False,),
        "chat_template": (),
        "documents": (),
        "ec_transfer_params": (),
        "echo": (False,),
        "kv_transfer_params": (),
        "media_io_kwargs": ({},),
        "mm_processor_kwargs": ({},),
        "return_prompt_text": (False,),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
    }

    cache_salt: str | None = None
