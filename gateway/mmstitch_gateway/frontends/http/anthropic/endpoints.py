"""POST /v1/messages and POST /v1/messages/count_tokens."""

from dataclasses import dataclass
from functools import partial

from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.types.prompt import Chat
from mmstitch_gateway.frontends.http.anthropic import schema, translation
from mmstitch_gateway.frontends.http.anthropic.replies import MessagesReply
from mmstitch_gateway.frontends.http.anthropic.template_traits import TemplateProbe, TemplateTraits
from mmstitch_gateway.frontends.http.endpoint import (
    Endpoint,
    EndpointContext,
    ParsedRequest,
    RequestParser,
)
from mmstitch_gateway.frontends.http.exchange import Exchange
from mmstitch_gateway.frontends.http.generation import GenerationEndpoint, ParsedGeneration
from mmstitch_gateway.frontends.http.media_urls import LoadedMedia
from mmstitch_gateway.frontends.http.openai.chat_requests import (
    chat_and_media,
    parse_translated,
)
from mmstitch_gateway.frontends.http.openai.chat_schema import ChatPrompt
from mmstitch_gateway.frontends.http.schema import parse_body, parse_fields
from mmstitch_gateway.frontends.http.served_model import ServedModel, resolve_model_name


class MessagesEndpoint(GenerationEndpoint):
    """POST /v1/messages."""

    has_bare_base64 = True

    def __init__(self, context: EndpointContext, template: TemplateProbe) -> None:
        super().__init__(context)
        self._template = template

    async def _parser(self) -> RequestParser[ParsedGeneration]:
        return partial(_parse_messages, await self._template.traits())


def _parse_messages(traits: TemplateTraits, body: bytes, model: ServedModel) -> ParsedGeneration:
    request = parse_body(schema.MessagesRequest, body)
    fields = translation.chat_request(request, traits)
    reply = MessagesReply(model.name_in_reply(request.model))
    return parse_translated(fields, translation.FIELD_NAMES, model, reply)


@dataclass(frozen=True, kw_only=True)
class _ParsedCount(ParsedRequest):
    model: str | None
    chat: Chat


class CountTokensEndpoint(Endpoint[_ParsedCount]):
    """POST /v1/messages/count_tokens. It encodes no image."""

    has_bare_base64 = True

    def __init__(self, context: EndpointContext, template: TemplateProbe) -> None:
        super().__init__(context)
        self._template = template

    async def _parser(self) -> RequestParser[_ParsedCount]:
        return partial(_parse_count, await self._template.traits())

    async def _answer(self, request: _ParsedCount, media: LoadedMedia, exchange: Exchange) -> None:
        gateway = self._context.gateway
        resolve_model_name(gateway, request.model)
        tokenized = await gateway.tokenize(
            request.chat, media.files, Stopwatch(), media.processor_kwargs
        )
        count = len(tokenized.token_ids)
        await exchange.send_json(
            {"input_tokens": count, "context_management": {"original_input_tokens": count}}
        )


def _parse_count(traits: TemplateTraits, body: bytes, model: ServedModel) -> _ParsedCount:
    request = parse_body(schema.CountTokensRequest, body)
    fields = translation.chat_prompt(request, traits)
    prompt = parse_fields(ChatPrompt, fields, translation.FIELD_NAMES)
    chat, media = chat_and_media(prompt, model.capabilities)
    return _ParsedCount(model=request.model, chat=chat, media=media)
