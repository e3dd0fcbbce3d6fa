"""Translates a Messages request into the chat request that vLLM makes of it."""

from collections.abc import Iterator, Sequence

from mmstitch.errors import InvalidRequestError
from mmstitch_gateway.frontends.http.anthropic import schema
from mmstitch_gateway.frontends.http.anthropic.template_traits import TemplateTraits
from mmstitch_gateway.frontends.http.bodies import BASE64_URL_PREFIX
from mmstitch_gateway.frontends.http.openai.chat_requests import BILLING_HEADER
from mmstitch_gateway.json_object import JsonObject, without_none

# The chat request's fields that have another name in a Messages request.
FIELD_NAMES = {
    "response_format": "output_config.format",
    "stop": "stop_sequences",
    "thinking_token_budget": "thinking.budget_tokens",
}
_SAME_IN_CHAT = (
    "cache_salt",
    "max_tokens",
    "min_tokens",
    "model",
    "stream",
    "temperature",
    "top_k",
    "top_p",
    "vllm_xargs",
    "watermarking",
)
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def chat_prompt(request: schema.CountTokensRequest, traits: TemplateTraits) -> JsonObject:
    """The chat request's fields that make its prompt."""
    effort = request.output_config.effort if request.output_config else None
    if request.thinking and request.thinking.type in ("disabled", "between_tools"):
        effort = traits.least_effort
    fields = {
        "messages": _messages(request, traits),
        "reasoning_effort": effort,
        **request.given("chat_template_kwargs"),
        **_tool_fields(request),
    }
    return without_none(fields)


def chat_request(request: schema.MessagesRequest, traits: TemplateTraits) -> JsonObject:
    fields = chat_prompt(request, traits) | request.given(*_SAME_IN_CHAT)
    fields["stop"] = request.extra("stop_sequences")
    if request.thinking and request.thinking.type == "enabled":
        fields["thinking_token_budget"] = request.thinking.budget_tokens
    output_format = request.output_config.format if request.output_config else None
    if output_format and output_format.json_schema:
        named_schema = {"name": "json_schema", "schema": output_format.json_schema}
        fields["response_format"] = {"type": "json_schema", "json_schema": named_schema}
    return without_none(fields)


def _messages(request: schema.CountTokensRequest, traits: TemplateTraits) -> list[JsonObject]:
    system = request.system or ""
    opening = system if isinstance(system, str) else _system_text(system)
    messages: list[JsonObject] = []
    for turn in request.messages:
        if isinstance(turn, schema.Turn):
            messages += _turn_messages(turn)
        elif not traits.takes_later_system_turns:
            opening += _system_text(turn.content)
        elif text := _system_text(turn.content):
            messages.append({"role": "system", "content": text})
    if opening:
        messages.insert(0, {"role": "system", "content": opening})
    return messages


def _system_text(content: str | Sequence[schema.SystemBlock]) -> str:
    if isinstance(content, str):
        texts = [content]
    else:
        texts = [block.text or "" for block in content if isinstance(block, schema.TextBlock)]
    return "".join(text for text in texts if not text.startswith(BILLING_HEADER))


def _turn_messages(turn: schema.Turn) -> Iterator[JsonObject]:
    """A turn as chat messages: the tools' results first, and then the rest of it."""
    if isinstance(turn.content, str):
        yield {"role": turn.role, "content": turn.content}
        return
    parts: list[str | JsonObject] = []
    thoughts = []
    calls = []
    for block in turn.content:
        match block:
            case schema.TextBlock() if block.text:
                parts.append(block.text)
            case schema.ImageBlock():
                parts.append(_image_part(block))
            case schema.ThinkingBlock():
                thoughts.append(block.thinking or "")
            case schema.ToolUseBlock():
                function = {"name": block.name or "", "arguments": block.input}
                calls.append({"id": block.id, "function": function})
            case schema.ToolResultBlock() if turn.role == "user":
                yield from _result_messages(block)
            case schema.ToolResultBlock():
                parts.append(_result_as_text(block))
    is_one_text = len(parts) == 1 and isinstance(parts[0], str)
    message = {"role": turn.role, "content": parts[0] if is_one_text else parts}
    if turn.role == "assistant":
        yield message | {"reasoning": "".join(thoughts), "tool_calls": calls}
    elif parts:
        yield message


def _result_messages(result: schema.ToolResultBlock) -> Iterator[JsonObject]:
    """A message each for the result's text, its images and the tools that it names."""
    tool_message = {"role": "tool", "tool_call_id": result.tool_use_id}
    content = result.content or ""
    if isinstance(content, str):
        yield {**tool_message, "content": content}
        return
    texts = [part.text or "" for part in content if isinstance(part, schema.TextBlock)]
    images = [_image_part(part) for part in content if isinstance(part, schema.ImageBlock)]
    tool_names = [part.name for part in content if isinstance(part, schema.FoundToolBlock)]
    yield {**tool_message, "content": "\n".join(texts)}
    if images:
        yield {"role": "user", "content": images}  # few templates take them from a tool
    if tool_names:
        references = [{"type": "tool_reference", "name": name} for name in tool_names]
        yield {**tool_message, "content": references}


def _result_as_text(result: schema.ToolResultBlock) -> str:
    if isinstance(result.content, list):
        raise InvalidRequestError(
            "messages: in an assistant's turn, a tool_result's content must be a string", "messages"
        )
    return f"Tool result: {result.content or ''}"


def _image_part(block: schema.ImageBlock) -> JsonObject:
    source = block.source
    url = source.url if isinstance(source, schema.UrlSource) else BASE64_URL_PREFIX + source.data
    return {"type": "image_url", "image_url": url}


def _tool_fields(request: schema.CountTokensRequest) -> JsonObject:
    tools = [_chat_tool(tool) for tool in _tools_at_the_end(request)]
    fields: JsonObject = {"tools": tools or None}
    choice = request.tool_choice
    if choice is None or (choice.type == "auto" and not tools):
        return fields
    named = {"type": "function", "function": {"name": choice.name}}
    fields["tool_choice"] = _TOOL_CHOICES.get(choice.type, named)
    fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
    return fields


def _tools_at_the_end(request: schema.CountTokensRequest) -> list[schema.Tool]:
    """The tools after the conversation's additions and removals. A template takes only one list."""
    changes = [
        block
        for turn in request.messages
        if isinstance(turn, schema.SystemTurn) and not isinstance(turn.content, str)
        for block in turn.content
        if not isinstance(block, schema.TextBlock)
    ]
    if not changes:
        return request.tools or []
    declared = {tool.name: tool for tool in request.tools or ()}
    is_offered = dict.fromkeys(declared, True)
    for change in changes:
        is_addition = isinstance(change, schema.ToolAdditionBlock)
        if isinstance(change.tool, schema.ToolDefinition):
            tool = change.tool.definition
        elif change.tool.name in declared:
            tool = declared[change.tool.name].model_copy(update={"defer_loading": None})
        else:
            name = change.tool.name[:200]
            raise InvalidRequestError(f"messages: a {change.type} names no tool: {name!r}", "tools")
        declared[tool.name] = tool
        is_offered[tool.name] = is_addition
    return [tool for tool in declared.values() if is_offered[tool.name]]


def _chat_tool(tool: schema.Tool) -> JsonObject:
    parameters = dict(tool.input_schema)
    parameters.setdefault("type", "object")
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    options = without_none({"strict": tool.strict, "defer_loading": tool.defer_loading})
    return {"type": "function", "function": function | options}
