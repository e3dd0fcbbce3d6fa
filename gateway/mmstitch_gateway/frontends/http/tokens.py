"""POST /tokenize and POST /detokenize, which are vLLM's own routes. Nothing is encoded."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.types.prompt import Chat
from mmstitch_gateway.frontends.http.endpoint import Endpoint, ParsedRequest, RequestParser
from mmstitch_gateway.frontends.http.exchange import Exchange
from mmstitch_gateway.frontends.http.media_urls import LoadedMedia
from mmstitch_gateway.frontends.http.openai.chat_requests import chat_and_media
from mmstitch_gateway.frontends.http.openai.chat_schema import ChatPrompt
from mmstitch_gateway.frontends.http.schema import parse_body
from mmstitch_gateway.frontends.http.served_model import ServedModel, resolve_model_name


class _TokenizeRequest(BaseModel):
    """Without a `prompt`, the same body is read as a chat too."""

    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool | None = None


@dataclass(frozen=True, kw_only=True)
class _ParsedTokenize(ParsedRequest):
    fields: _TokenizeRequest
    prompt: str | Chat


class TokenizeEndpoint(Endpoint[_ParsedTokenize]):
    """The token IDs of a text, or of a chat with its images and videos expanded."""

    async def _parser(self) -> RequestParser[_ParsedTokenize]:
        return _parse_tokenize

    async def _answer(
        self, request: _ParsedTokenize, media: LoadedMedia, exchange: Exchange
    ) -> None:
        gateway = self._context.gateway
        fields = request.fields
        resolve_model_name(gateway, fields.model)
        if isinstance(request.prompt, Chat):
            tokenized = await gateway.tokenize(
                request.prompt, media.files, Stopwatch(), media.processor_kwargs
            )
            ids = tokenized.token_ids
        else:
            ids = await gateway.encode_text(
                request.prompt, add_special_tokens=fields.add_special_tokens
            )
        decoded = await gateway.decode_tokens(ids) if fields.return_token_strs else None
        reply = {
            "count": len(ids),
            "max_model_len": gateway.info.context_length,
            "tokens": ids,
            "token_strs": decoded.tokens if decoded else None,
        }
        await exchange.send_json(reply)


def _parse_tokenize(body: bytes, model: ServedModel) -> _ParsedTokenize:
    fields = parse_body(_TokenizeRequest, body)
    if fields.prompt is not None:
        return _ParsedTokenize(fields=fields, prompt=fields.prompt)
    chat, media = chat_and_media(parse_body(ChatPrompt, body), model.capabilities)
    return _ParsedTokenize(fields=fields, prompt=chat, media=media)


class _DetokenizeRequest(BaseModel):
    model: str | None = None
    tokens: list[Annotated[int, Field(ge=0)]] = Field(fail_fast=True)


@dataclass(frozen=True, kw_only=True)
class _ParsedDetokenize(ParsedRequest):
    fields: _DetokenizeRequest


class DetokenizeEndpoint(Endpoint[_ParsedDetokenize]):
    """The text of token IDs, with special tokens spelled out."""

    async def _parser(self) -> RequestParser[_ParsedDetokenize]:
        return lambda body, _: _ParsedDetokenize(fields=parse_body(_DetokenizeRequest, body))

    async def _answer(
        self, request: _ParsedDetokenize, media: LoadedMedia, exchange: Exchange
    ) -> None:
        gateway = self._context.gateway
        resolve_model_name(gateway, request.fields.model)
        decoded = await gateway.decode_tokens(request.fields.tokens)
        await exchange.send_json({"prompt": decoded.text})
