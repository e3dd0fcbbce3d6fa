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
    # Whether a field that is in neither list is the backend's to judge.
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


class TextPart(_CheckedObject):
    """Text in a message's content."""

    type: Literal["text"]
    text: str


class RefusalPart(_CheckedObject):
    """A refusal in an earlier assistant message. The template gets it as ordinary text."""

    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(_CheckedObject):
    """Where an image is: a data URL, an http(s) URL, or sha256:<hex>."""

    ignored = ("detail", "format")  # the checkpoint decides the first, and the bytes the second
    url: str


def _wrap_bare_url(value: Any) -> Any:
    """Several clients send the URL without the object around it."""
    return {"url": value} if isinstance(value, str) else value


class ImageUrlPart(_CheckedObject):
    """An image in a message's content."""

    ignored = (
        *_CheckedObject.ignored,
        "detail",
        "uuid",
    )  # vLLM's name for an image; ours is its hash
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(_wrap_bare_url)]


ContentPart = Annotated[TextPart | RefusalPart | ImageUrlPart, Field(discriminator="type")]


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
    arguments: str | dict[str, Any] = ""


class ChatToolCall(BaseModel):
    """A tool call in an earlier assistant message."""

    id: str = ""
    type: Literal["function"] = "function"
    function: ChatFunctionCall


class ChatMessage(_CheckedObject):
    """One of a request's `messages`."""

    # Clients send replies back with what their library added.
    ignored = (*_CheckedObject.ignored, "annotations", "parsed", "provider_specific_fields")
    neutral = {"prefix": (False,)}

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
