"""The schema of a Messages request, as far as vLLM reads it. Other keys are ignored."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from mmstitch_gateway.frontends.http.openai.sampling import NEVER_FORWARDED
from mmstitch_gateway.frontends.http.schema import CheckedObject, StringOrList


class TextBlock(BaseModel):
    """Text in a message, a system prompt or a tool's result."""

    type: Literal["text"]
    text: str | None = None


class Base64Source(BaseModel):
    """An image file. Its `media_type` is ignored: the bytes tell."""

    type: Literal["base64"]
    data: str


class UrlSource(BaseModel):
    """Where an image is: a data URL, an http(s) URL, or sha256:<hex>."""

    type: Literal["url"]
    url: str


def _base64_by_default(source: Any) -> Any:
    return {"type": "base64", **source} if isinstance(source, dict) else source


class ImageBlock(BaseModel):
    """An image in a message or a tool's result."""

    type: Literal["image"]
    source: Annotated[
        Base64Source | UrlSource, Field(discriminator="type"), BeforeValidator(_base64_by_default)
    ]


class ThinkingBlock(BaseModel):
    """An earlier turn's reasoning. Its signature is not checked."""

    type: Literal["thinking"]
    thinking: str | None = None


class IgnoredBlock(BaseModel):
    """A block that has nothing to show to the model."""

    type: Literal["redacted_thinking", "tool_reference"]


class ToolUseBlock(BaseModel):
    """A tool call in an earlier assistant turn."""

    type: Literal["tool_use"]
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None


class FoundToolBlock(BaseModel):
    """A tool that the caller's tool search has found."""

    type: Literal["tool_reference"]
    name: str = Field(validation_alias=AliasChoices("tool_name", "name"))


ResultPart = Annotated[TextBlock | ImageBlock | FoundToolBlock, Field(discriminator="type")]


class ToolResultBlock(BaseModel):
    """What a tool returned."""

    type: Literal["tool_result"]
    tool_use_id: str | None = None
    content: StringOrList[ResultPart] | None = None


class Tool(BaseModel):
    """A tool that the caller runs. Anthropic's own tools, which have no schema, are refused."""

    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolReference(BaseModel):
    """A declared tool, by its name."""

    type: Literal["tool_reference"]
    name: str


class ToolDefinition(BaseModel):
    """A tool that is declared in the middle of a conversation."""

    type: Literal["tool_definition"]
    definition: Tool


class ToolAdditionBlock(BaseModel):
    """Offers a tool from this turn on."""

    type: Literal["tool_addition"]
    tool: ToolReference | ToolDefinition = Field(discriminator="type")


class ToolRemovalBlock(BaseModel):
    """Withdraws a tool from this turn on."""

    type: Literal["tool_removal"]
    tool: ToolReference


TurnBlock = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | IgnoredBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
]
SystemBlock = Annotated[
    TextBlock | ToolAdditionBlock | ToolRemovalBlock, Field(discriminator="type")
]


class Turn(BaseModel):
    """A message of the user or the assistant."""

    role: Literal["user", "assistant"]
    content: StringOrList[TurnBlock]


class SystemTurn(BaseModel):
    """Instructions among the messages, such as Claude Code's reminders."""

    role: Literal["system"]
    content: StringOrList[SystemBlock]


class ToolChoice(BaseModel):
    """A request's `tool_choice`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(BaseModel):
    """A request's `thinking`."""

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = None


class OutputFormat(BaseModel):
    """The JSON schema that an answer must follow."""

    type: Literal["json_schema"] = "json_schema"
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class OutputConfig(BaseModel):
    """A request's `output_config`."""

    effort: str | None = None
    format: OutputFormat | None = None


class CountTokensRequest(CheckedObject):
    """The fields of a request that make its prompt."""

    model: str | None = None
    system: StringOrList[TextBlock] | None = None
    messages: list[Annotated[Turn | SystemTurn, Field(discriminator="role")]]
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None


class MessagesRequest(CountTokensRequest):
    """A request for an answer. The chat schema checks the fields that are passed on as they are."""

    refused = NEVER_FORWARDED

    max_tokens: int
