"""vLLM's outputs as typed steps.

Nothing in a message, a tool call or the usage is lost. A field becomes a typed one only if it has
a value. Nulls, and fields that we do not know, stay in `extra`.
"""

from collections.abc import Sequence
from typing import Any

from mmstitch.types.results import PlacedImage, TokenizedPrompt
from mmstitch_gateway.backends.events import (
    ChoiceDelta,
    GenerationStep,
    SamplingInEffect,
    TokenUsage,
    ToolCallDelta,
)
from mmstitch_gateway.backends.request import GenerationRequest
from mmstitch_gateway.backends.vllm.requests import is_completion
from mmstitch_gateway.json_object import JsonObject

# Of the generate route's other top-level fields, these are the ones that the chat route has too.
_CHAT_ROUTE_FIELDS = ("prompt_logprobs", "metrics")


def step_from_output(
    output: JsonObject, fields: JsonObject, request: GenerationRequest
) -> GenerationStep:
    """Convert one output of the generate route, which it uses up. `fields` were rendered."""
    usage = output.get("usage")
    return GenerationStep(
        choices=[_choice(choice, fields, request) for choice in output["choices"]],
        usage=None if usage is None else _usage(usage, request.tokenized),
        extra={name: output[name] for name in _CHAT_ROUTE_FIELDS if output.get(name) is not None},
    )


def sampling_in_effect(sampling_params: JsonObject) -> SamplingInEffect:
    """From a rendered request, which leaves out the values that equal vLLM's own defaults."""
    return SamplingInEffect(
        max_tokens=sampling_params["max_tokens"],
        temperature=sampling_params.get("temperature", 1.0),
        top_p=sampling_params.get("top_p", 1.0),
        presence_penalty=sampling_params.get("presence_penalty", 0.0),
        frequency_penalty=sampling_params.get("frequency_penalty", 0.0),
    )


def _choice(choice: JsonObject, fields: JsonObject, request: GenerationRequest) -> ChoiceDelta:
    logprobs = choice.get("logprobs")
    if logprobs and not fields.get("logprob_token_ids"):
        if is_completion(request):
            _trim_as_completion(logprobs, fields["logprobs"])
        else:
            _trim_as_chat(logprobs, fields.get("top_logprobs") or 0)
    # Only an output that went through a parser has a message.
    message = choice.get("delta" if fields["stream"] else "message")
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


def _trim_as_chat(logprobs: JsonObject, wanted: object) -> None:
    """Unlike the chat route, generate lists one alternative even when none was asked for."""
    if isinstance(wanted, int) and wanted >= 0:
        for token in logprobs["content"]:
            del token["top_logprobs"][wanted:]


def _trim_as_completion(logprobs: JsonObject, wanted: int) -> None:
    """Keep the chosen token, which comes first, and the `wanted` likeliest. It may be one."""
    if wanted <= 0:
        return
    for token in logprobs["content"]:
        listed = token["top_logprobs"]
        if len(listed) > wanted and token["logprob"] >= listed[wanted]["logprob"]:
            del listed[wanted:]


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


def _usage(usage: JsonObject, prompt: TokenizedPrompt) -> TokenUsage:
    details = usage.get("prompt_tokens_details")
    if details and prompt.media:  # the chat route counts these, and the generate route does not
        by_modality = {"image": prompt.images, "video": prompt.videos}
        details["multimodal_tokens"] = {
            modality: _token_count(media) for modality, media in by_modality.items() if media
        }
    return TokenUsage(
        prompt_tokens=_take(usage, "prompt_tokens"),
        completion_tokens=_take(usage, "completion_tokens"),
        total_tokens=_take(usage, "total_tokens"),
        extra=usage,
    )


def _token_count(media: Sequence[PlacedImage]) -> int:
    return sum(placement.length for placed in media for placement in placed.placements)


def _take(fields: JsonObject, name: str) -> Any:
    """Remove a field and return its value. A null stays where it is."""
    if fields.get(name) is None:
        return None
    return fields.pop(name)
