"""The schema of a Responses request, as far as vLLM reads it. Other keys are ignored."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from mmstitch_gateway.frontends.http.openai.chat_schema import (
    ChatMessage,
    MessageContent,
    VideoUrlPart,
)
from mmstitch_gateway.frontends.http.openai.sampling import NEVER_FORWARDED
from mmstitch_gateway.frontends.http.schema import CheckedObject, RefusedFields, StringOrList


class _Echoed(BaseModel):
    """An object that the reply repeats, with any keys that we do not read."""

    model_config = ConfigDict(extra="allow")


class Tool(_Echoed):
    """A tool of any type: a function, a custom tool, a namespace of tools, or a built-in one."""

    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    format: dict[str, Any] | None = None  # of a custom tool's input
    tools: "list[Tool] | None" = None  # in a namespace
    execution: str | None = None  # who runs a tool search: "client" or "server"


def _refuse_video(content: MessageContent) -> MessageContent:
    if isinstance(content, list) and any(isinstance(part, VideoUrlPart) for part in content):
        raise ValueError("a video_url part is not supported here; use /v1/chat/completions")
    return content


_Content = Annotated[MessageContent, AfterValidator(_refuse_video)]


class MessageItem(ChatMessage):
    """A message. vLLM reads it as one of a chat request."""

    type: Literal["message"]
    content: _Content | None = None
    status: Any = None


class ItemText(BaseModel):
    """A part of a reasoning item's content or summary."""

    text: str


class ReasoningItem(CheckedObject):
    """An earlier turn's reasoning."""

    refused: ClassVar[RefusedFields] = {"encrypted_content": ("",)}

    type: Literal["reasoning"]
    content: list[ItemText] | None = None
    summary: list[ItemText] | None = None
    status: Any = None


class FunctionCallItem(BaseModel):
    """An earlier call of a function tool."""

    type: Literal["function_call"]
    call_id: str | None = None
    namespace: str | None = None
    name: str
    arguments: Any = None


class CustomCallItem(BaseModel):
    """An earlier call of a custom tool, which takes free text."""

    type: Literal["custom_tool_call"]
    call_id: str | None = None
    name: str
    input: str | None = None


class CallOutputItem(BaseModel):
    """What a tool returned."""

    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: _Content | None = None


class SearchCallItem(BaseModel):
    """An earlier call of the tool search."""

    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: Any = None


class SearchOutputItem(BaseModel):
    """The tools that a search has loaded."""

    type: Literal["tool_search_output"]
    call_id: str | None = None
    tools: list[Tool]


class AdditionalToolsItem(BaseModel):
    """Tools that are declared among the items, as Codex does."""

    type: Literal["additional_tools"]
    tools: list[Tool]


CallItem = FunctionCallItem | CustomCallItem | SearchCallItem


def _message_by_default(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "message"}
    return item


InputItem = Annotated[
    MessageItem
    | ReasoningItem
    | CallItem
    | CallOutputItem
    | SearchOutputItem
    | AdditionalToolsItem,
    Field(discriminator="type"),
    BeforeValidator(_message_by_default),
]


class NamedToolChoice(_Echoed):
    """The one tool that the model must call."""

    type: Literal["function", "custom"]
    name: str


class Reasoning(_Echoed):
    """A request's `reasoning`."""

    effort: str | None = None


class TextFormat(_Echoed):
    """The form that an answer must take."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = Field(None, alias="schema")


class TextConfig(_Echoed):
    """A request's `text`."""

    format: TextFormat | None = None


class ResponsesRequest(CheckedObject):
    """A request. The chat schema checks the fields that are passed on as they are."""

    refused: ClassVar[RefusedFields] = {
        **NEVER_FORWARDED,
        "background": (False,),
        "conversation": (),
        "enable_response_messages": (False,),
        "previous_input_messages": ([],),
        "prompt": (),
    }

    model: str | None = None
    instructions: str | None = None
    input: StringOrList[InputItem]
    previous_response_id: str | None = None
    max_output_tokens: int | None = Field(None, gt=0)
    tools: list[Tool] | None = None
    tool_choice: NamedToolChoice | Literal["auto", "none", "required"] | None = None
    reasoning: Reasoning | None = None
    text: TextConfig | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    request_id: str | None = None

    @property
    def items(self) -> list[InputItem]:
        if isinstance(self.input, str):
            return [MessageItem(type="message", role="user", content=self.input)]
        return self.input

    @property
    def includes_logprobs(self) -> bool:
        return "message.output_text.logprobs" in (self.include or ())
