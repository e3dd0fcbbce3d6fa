"""POST /v1/responses, and the routes of stored responses, of which there are none."""

from dataclasses import replace

from fastapi import FastAPI

from mmstitch.types.prompt import Chat
from mmstitch_gateway.frontends.http.endpoint import RequestParser
from mmstitch_gateway.frontends.http.errors import NotFoundError
from mmstitch_gateway.frontends.http.generation import GenerationEndpoint, ParsedGeneration
from mmstitch_gateway.frontends.http.openai.chat_requests import parse_translated
from mmstitch_gateway.frontends.http.openai.responses import schema, translation
from mmstitch_gateway.frontends.http.openai.responses.replies import ResponsesReply
from mmstitch_gateway.frontends.http.openai.responses.tools import ToolSet
from mmstitch_gateway.frontends.http.schema import parse_body
from mmstitch_gateway.frontends.http.served_model import ServedModel


class ResponsesEndpoint(GenerationEndpoint):
    """POST /v1/responses."""

    async def _parser(self) -> RequestParser[ParsedGeneration]:
        return _parse


def _parse(body: bytes, model: ServedModel) -> ParsedGeneration:
    request = parse_body(schema.ResponsesRequest, body)
    if request.previous_response_id is not None:
        raise _not_stored("previous_response_id")
    tools = ToolSet(request, shows_search=not model.runs_on_vllm("0.32", "0.33", "0.34"))
    fields = translation.chat_request(request, tools)
    # On this route alone, vLLM adds a BOS even to a prompt whose template has written one.
    fields["add_special_tokens"] = model.capabilities.passthrough_fields
    reply = ResponsesReply(request, tools, model)
    parsed = parse_translated(fields, translation.FIELD_NAMES, model, reply)
    # It also takes tools without a parser. A forced call needs one here, or it would not be made.
    options = replace(parsed.options, needs_tool_parser="tool_choice" in fields)
    assert isinstance(parsed.prompt, Chat)
    prompt = replace(parsed.prompt, tools=parsed.prompt.tools[: tools.listed_count])
    return replace(parsed, prompt=prompt, options=options)


def add_stored_response_routes(app: FastAPI) -> None:
    @app.get("/v1/responses/{response_id}")
    @app.post("/v1/responses/{response_id}/cancel")
    async def stored_response() -> None:
        raise _not_stored("response_id")


def _not_stored(field: str) -> NotFoundError:
    return NotFoundError(
        f"{field}: not found, as no response is stored; send the whole conversation as input", field
    )
