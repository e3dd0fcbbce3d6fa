"""What the replies of the chat and completions routes share."""

from mmstitch.errors import MmstitchError
from mmstitch_gateway.backends.events import TokenUsage
from mmstitch_gateway.frontends.http.errors import openai_error, status_of
from mmstitch_gateway.frontends.http.exchange import server_sent_event
from mmstitch_gateway.json_object import JsonObject, without_none

END_OF_STREAM = b"data: [DONE]\n\n"


def error_chunk(error: MmstitchError) -> bytes:
    return server_sent_event(openai_error(error, status_of(error))) + END_OF_STREAM


def usage_fields(usage: TokenUsage) -> JsonObject:
    counts = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
    }
    return {**without_none(counts), **usage.extra}
