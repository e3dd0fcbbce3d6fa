"""Translates a Responses request into a chat request that gives the same prompt in vLLM."""

from collections.abc import Sequence

from mmstitch.errors import InvalidRequestError
from mmstitch_gateway.frontends.http.openai.chat_schema import (
    ChatFunctionCall,
    ChatMessage,
    ChatToolCall,
    ImageUrlPart,
    MessageContent,
    ToolReferencePart,
    VideoUrlPart,
)
from mmstitch_gateway.frontends.http.openai.responses import schema
from mmstitch_gateway.frontends.http.openai.responses.tools import (
    CUSTOM_INPUT,
    SEARCH_FUNCTION,
    ToolSet,
    describe_tools,
    function_name,
)
from mmstitch_gateway.json_object import JsonObject, without_none

# The chat request's fields that have another name in a Responses request.
FIELD_NAMES = {"logprobs": "include", "messages": "input", "response_format": "text.format"}
_SAME_IN_CHAT = (
    "cache_salt",
    "chat_template_kwargs",
    "frequency_penalty",
    "ignore_eos",
    "include_reasoning",
    "include_stop_str_in_output",
    "logit_bias",
    "media_io_kwargs",
    "min_p",
    "mm_processor_kwargs",
    "model",
    "parallel_tool_calls",
    "presence_penalty",
    "priority",
    "prompt_cache_key",
    "repetition_penalty",
    "seed",
    "session_id",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "stop",
    "stop_token_ids",
    "stream",
    "structured_outputs",
    "temperature",
    "thinking_token_budget",
    "top_k",
    "top_p",
    "vllm_xargs",
    "watermarking",
)

_NotText = ImageUrlPart | VideoUrlPart | ToolReferencePart


def chat_request(request: schema.ResponsesRequest, tools: ToolSet) -> JsonObject:
    items = [item for item in request.items if not isinstance(item, schema.AdditionalToolsItem)]
    fields = {
        **request.given(*_SAME_IN_CHAT),
        "messages": _messages(request.instructions, items),
        "max_tokens": request.max_output_tokens,
        "tools": tools.chat_tools or None,
        "tool_choice": _tool_choice(request, tools),
        "reasoning_effort": request.reasoning.effort if request.reasoning else None,
        "response_format": _response_format(request.text),
    }
    if request.includes_logprobs:
        fields |= {"logprobs": True, "top_logprobs": request.top_logprobs}
    if items and _is_unfinished(items[-1]):
        fields |= {"add_generation_prompt": False, "continue_final_message": True}
    return without_none(fields)


def _messages(instructions: str | None, items: Sequence[schema.InputItem]) -> list[ChatMessage]:
    """An assistant's turn is several items: its reasoning, its text, and each of its calls."""
    messages = [ChatMessage(role="system", content=instructions)] if instructions else []

    def assistant_turn(lacking: str | None = None) -> ChatMessage:
        """The last message, if it is the assistant's and has room for the item. Else a new one."""
        is_assistants = bool(messages) and messages[-1].role == "assistant"
        if not is_assistants or (lacking and getattr(messages[-1], lacking) is not None):
            messages.append(ChatMessage(role="assistant"))
        return messages[-1]

    for item in items:
        match item:
            case schema.MessageItem(role="assistant") if item.content:
                assistant_turn(lacking="content").content = _assistant_content(item.content)
            case schema.MessageItem(role="assistant", content=""):
                assistant_turn(lacking="content").content = ""
            case schema.MessageItem():
                messages.append(item)
            case schema.ReasoningItem():
                parts = item.content or item.summary
                assistant_turn(lacking="reasoning").reasoning = parts[0].text if parts else ""
            case schema.CallOutputItem():
                result = ChatMessage(role="tool", tool_call_id=item.call_id, content=item.output)
                messages.append(result)
            case schema.SearchOutputItem():
                loaded = describe_tools(item.tools)
                messages.append(ChatMessage(role="tool", tool_call_id=item.call_id, content=loaded))
            case schema.FunctionCallItem() | schema.CustomCallItem() | schema.SearchCallItem():
                turn = assistant_turn()
                turn.tool_calls = turn.tool_calls or []
                turn.tool_calls.append(_tool_call(item))
    return messages


def _assistant_content(parts: MessageContent) -> MessageContent:
    """One part becomes a string, as in vLLM. Several are all kept, where vLLM keeps the first."""
    if isinstance(parts, str):
        return parts
    texts = [part.text or "" for part in parts if not isinstance(part, _NotText)]
    if len(texts) < len(parts):
        raise InvalidRequestError("input: an assistant's message cannot hold an image", "input")
    return texts[0] if len(texts) == 1 else parts


def _tool_call(item: schema.CallItem) -> ChatToolCall:
    if isinstance(item, schema.CustomCallItem):
        function = ChatFunctionCall(name=item.name, arguments={CUSTOM_INPUT: item.input or ""})
    elif isinstance(item, schema.SearchCallItem):
        function = ChatFunctionCall(name=SEARCH_FUNCTION, arguments=item.arguments)
    else:
        name = function_name(item.namespace, item.name)
        function = ChatFunctionCall(name=name, arguments=item.arguments)
    return ChatToolCall(id=item.call_id, function=function)


def _is_unfinished(item: schema.InputItem) -> bool:
    """Whether the model is to go on with this item, and not to open a new turn."""
    if not isinstance(item, schema.MessageItem | schema.ReasoningItem):
        return False
    return item.status in ("in_progress", "incomplete")


def _tool_choice(request: schema.ResponsesRequest, tools: ToolSet) -> str | JsonObject | None:
    choice = request.tool_choice
    if isinstance(choice, schema.NamedToolChoice):
        return {"type": "function", "function": {"name": tools.chosen_function(choice.name)}}
    return None if choice == "auto" else choice  # the default, and refused in a chat without tools


def _response_format(text: schema.TextConfig | None) -> JsonObject | None:
    wanted = text.format if text else None
    if wanted and wanted.type == "json_object":
        return {"type": "json_object"}
    if wanted and wanted.type == "json_schema" and wanted.json_schema is not None:
        named_schema = {"name": "json_schema", "schema": wanted.json_schema}
        return {"type": "json_schema", "json_schema": named_schema}
    return None
