"""vLLM's outputs as typed steps.

Nothing in a message, a tool call or the usage is lost. A field becomes a typed one only if it has
a value. Nulls, and fields that we do not know, stay in `extra`.
"""

from typing import Any

from mmstitch_gateway.backends.events import ChoiceDelta, GenerationStep, TokenUsage, ToolCallDelta
from mmstitch_gateway.json_object import JsonObject

# Of the generate route's other top-level fields, these are the ones that the chat route has too.
_CHAT_ROUTE_FIELDS = ("prompt_logprobs", "metrics")


def step_from_output(output: JsonObject, chat: JsonObject) -> GenerationStep:
    """Convert one output of the generate route, which it uses up. `chat` is the request."""
    usage = output.get("usage")
    return GenerationStep(
        choices=[_choice(choice, chat) for choice in output["choices"]],
        usage=None if usage is None else _usage(usage),
        extra={name: output[name] for name in _CHAT_ROUTE_FIELDS if output.get(name) is not None},
    )


def _choice(choice: JsonObject, chat: JsonObject) -> ChoiceDelta:
    logprobs = choice.get("logprobs")
    if logprobs:
        _trim_top_logprobs(logprobs, chat)
    # Only an output that went through a parser has a message.
    message = choice.get("delta" if chat["stream"] else "message")
    if message is None:
        message = {"content": choice["text"]}
    tool_calls = message.pop("tool_calls") if message.get("tool_calls") else ()
    return ChoiceDelta(
        index=choice["index"],
        text=_take(message, "content"),
        reasoning=_take(message, "reasoning"),
        tool_calls=[_tool_call(call) for call in tool_calls],
        token_ids=choice.get("token_ids"),
        finish_reason=choice["finish_reason"],
        extra={"logprobs": logprobs, "stop_reason": choice.get("stop_reason")},
        message_extra=message,
    )


def _trim_top_logprobs(logprobs: JsonObject, chat: JsonObject) -> None:
    """Unlike the chat route, generate lists one alternative even when none was asked for."""
    wanted = chat.get("top_logprobs") or 0
    if isinstance(wanted, int) and wanted >= 0 and not chat.get("logprob_token_ids"):
        for token in logprobs["content"]:
            del token["top_logprobs"][wanted:]


def _tool_call(call: JsonObject) -> ToolCallDelta:
    function = call.pop("function") if call.get("function") else {}
    return ToolCallDelta(
        index=_take(call, "index"),
        id=_take(call, "id"),
        name=_take(function, "name"),
        arguments=_take(function, "arguments"),
        extra=call,
        function_extra=function,
    )


def _usage(usage: JsonObject) -> TokenUsage:
    return TokenUsage(
        prompt_tokens=_take(usage, "prompt_tokens"),
        completion_tokens=_take(usage, "completion_tokens"),
        total_tokens=_take(usage, "total_tokens"),
        extra=usage,
    )


def _take(fields: JsonObject, name: str) -> Any:
    """Remove a field and return its value. A null stays where it is."""
    if fields.get(name) is None:
        return None
    return fields.pop(name)
