"""The body of a chat completion request, as far as we can honour it."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class RefusalPart(BaseModel):
    """In an earlier assistant turn. To the template it is what the assistant said."""

    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(BaseModel):
    url: str  # `detail` is ignored: the checkpoint decides the resolution


class ImageUrlPart(BaseModel):
    type: Literal["image_url"]
    # Several clients send the URL without the object around it.
    image_url: Annotated[
        ImageUrl, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)
    ]


Part = Annotated[TextPart | RefusalPart | ImageUrlPart, Field(discriminator="type")]


def _string_or_list(value: Any) -> str:
    """Without this, a fault in one item would be reported as "not a string"."""
    return "string" if isinstance(value, str) else "list"


Content = Annotated[
    Annotated[str, Tag("string")] | Annotated[list[Part], Tag("list")],
    Discriminator(_string_or_list),
]


class Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(BaseModel):
    role: str
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's newer name for it
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    # These would be part of the conversation, and no template has a place for them.
    audio: None = None
    function_call: None = None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    # Fields that are not listed are kept, and checked against the tables below.
    model_config = ConfigDict(extra="allow")

    model: str | None = None  # any name: the reply says which model answered
    messages: list[Message] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


# Fields that cannot change the answer.
IGNORED = frozenset(
    {
        "metadata",
        "prediction",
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
    "continue_final_message": (False,),
    "frequency_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "n": (1,),
    # No reply has tool calls, so it has neither several nor any that were ruled out.
    "parallel_tool_calls": (True, False),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "top_logprobs": (0,),
}
