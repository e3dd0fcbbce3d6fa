"""The body of a chat completion request, as far as we can honour it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class _Object(BaseModel):
    model_config = ConfigDict(extra="ignore")


class TextPart(_Object):
    type: Literal["text"]
    text: str


class ImageUrl(_Object):
    url: str


class ImageUrlPart(_Object):
    type: Literal["image_url"]
    # Several clients send the URL without the object around it.
    image_url: Annotated[
        ImageUrl, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)
    ]


class Function(_Object):
    name: str
    arguments: str = ""


class ToolCall(_Object):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(_Object):
    role: str
    content: str | list[Annotated[TextPart | ImageUrlPart, Field(discriminator="type")]] | None = (
        None
    )
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class ChatRequest(BaseModel):
    # Fields that are not listed are kept, and checked against the tables below.
    model_config = ConfigDict(extra="allow")

    model: str | None = None  # any name: the reply says which model answered
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


# Fields that cannot change the answer.
IGNORED = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)

# Fields that we do not honour, with the values that ask for nothing. Clients send those unbidden.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "n": (1,),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "stream": (False,),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}
