"""POST /v1/completions. Each of a request's prompts is one generation, and several run at once."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace

from mmstitch.errors import ContextLengthError, OverloadedError, UnavailableError
from mmstitch.runtime.tasks import map_with_backpressure
from mmstitch.types.prompt import TokenIds
from mmstitch_gateway.backends.events import GenerationStep
from mmstitch_gateway.backends.request import GenerationOptions
from mmstitch_gateway.frontends.http.endpoint import Endpoint, ParsedRequest, RequestParser
from mmstitch_gateway.frontends.http.exchange import Exchange
from mmstitch_gateway.frontends.http.media_urls import LoadedMedia
from mmstitch_gateway.frontends.http.openai.chunks import error_chunk
from mmstitch_gateway.frontends.http.openai.completions import schema
from mmstitch_gateway.frontends.http.openai.completions.replies import (
    CompletionReply,
    EncodedPrompt,
)
from mmstitch_gateway.frontends.http.schema import parse_body
from mmstitch_gateway.frontends.http.served_model import ServedModel
from mmstitch_gateway.json_object import without_none

_DEFAULT_MAX_TOKENS = 16  # this API's, whatever the checkpoint's is


@dataclass(frozen=True, kw_only=True)
class _ParsedCompletion(ParsedRequest):
    fields: schema.CompletionRequest
    options: GenerationOptions
    reply: CompletionReply


def _parse(body: bytes, model: ServedModel) -> _ParsedCompletion:
    capabilities = model.capabilities
    if capabilities.passthrough_fields:
        request = parse_body(schema.CompletionRequest, body)
    else:
        request = parse_body(schema.PlainCompletionRequest, body)
    max_tokens = _DEFAULT_MAX_TOKENS if request.max_tokens is None else request.max_tokens
    applied_here = {"prompts", "truncate_prompt_tokens"}
    passthrough = without_none(request.model_dump(exclude=applied_here, exclude_unset=True))
    passthrough.pop("suffix", None)  # it is empty, but vLLM refuses even that
    if request.echo and max_tokens == 0:
        max_tokens = 1  # as in vLLM, a token is generated and not shown
    passthrough["max_tokens"] = max_tokens
    options = GenerationOptions(
        sampling=request.sampling(max_tokens, skips_special_by_default=True),
        stream=bool(request.stream),
        model=request.model if capabilities.model_names else None,
        passthrough=passthrough if capabilities.passthrough_fields else None,
    )
    reply = CompletionReply(request, model.name_in_reply(request.model))
    return _ParsedCompletion(fields=request, options=options, reply=reply)


class CompletionsEndpoint(Endpoint[_ParsedCompletion]):
    """POST /v1/completions."""

    async def _parser(self) -> RequestParser[_ParsedCompletion]:
        return _parse

    async def _answer(
        self, request: _ParsedCompletion, media: LoadedMedia, exchange: Exchange
    ) -> None:
        reply = request.reply
        options = exchange.with_routing_headers(request.options)
        prompts = [
            await self._encode(request.fields, index)
            for index in range(len(request.fields.prompts))
        ]
        slots = asyncio.Semaphore(self._prompts_at_once())

        async def answer(prompt: EncodedPrompt) -> GenerationStep:
            async with slots:
                (step,) = [step async for step in self._steps(prompt, options)]
            return step

        async def relay(prompt: EncodedPrompt) -> None:
            async with slots, aclosing(self._steps(prompt, options)) as steps:
                async for step in steps:
                    if not exchange.is_streaming:
                        await exchange.start_stream(error_chunk)
                    body = reply.server_sent_events(prompt, step)
                    if body:
                        await exchange.send_events(body)

        if options.stream:
            await map_with_backpressure(relay, prompts)
            await exchange.end_stream(reply.last_events())
        else:
            answers = await map_with_backpressure(answer, prompts)
            await exchange.send_json(reply.whole(zip(prompts, answers, strict=True)))

    def _prompts_at_once(self) -> int:
        """A batch takes at most half of --max-generations, so that it shuts no one else out."""
        gateway = self._context.gateway
        batch_size = gateway.capabilities.batch_size
        max_generations = gateway.settings.llm.max_generations
        if max_generations is None:  # a backend's default is several of its batches
            return batch_size
        return min(batch_size, max(1, max_generations // 2))

    async def _encode(self, request: schema.CompletionRequest, index: int) -> EncodedPrompt:
        gateway = self._context.gateway
        given = request.prompts[index]
        if isinstance(given, str):
            ids = await gateway.encode_text(given, add_special_tokens=request.add_special_tokens)
        else:
            ids = given
        ids = await self._truncate(ids, request, is_text=isinstance(given, str))
        context_length = gateway.info.context_length
        if len(ids) >= context_length:  # the core would say so only after a stream has begun
            raise ContextLengthError(
                f"prompt {index + 1} is {len(ids)} tokens, which leaves no room in the model's "
                f"context of {context_length}"
            )
        prompt = EncodedPrompt(index=index, token_ids=ids)
        if request.echo and not request.return_token_ids:  # then vLLM echoes the IDs alone
            text = given if isinstance(given, str) else (await gateway.decode_tokens(given)).text
            prompt = replace(prompt, echoed_text=text)
        if request.echo and request.logprobs is not None:
            first_token = await gateway.decode_tokens(ids[:1])
            prompt = replace(prompt, first_token=first_token.text)
        return prompt

    async def _truncate(
        self, ids: list[int], request: schema.CompletionRequest, *, is_text: bool
    ) -> list[int]:
        """The IDs that `truncate_prompt_tokens` keeps: by default, the last ones."""
        gateway = self._context.gateway
        limit = request.truncate_prompt_tokens
        if limit == -1:
            limit = gateway.info.context_length - 1  # which leaves room for one token
        if limit is None or len(ids) <= limit:
            return ids
        if request.truncation_side == "right":
            return ids[:limit]
        bos: list[int] = []
        if is_text and request.truncation_side is None:  # vLLM then cuts before it adds the BOS
            bos = await gateway.encode_text("", add_special_tokens=request.add_special_tokens)
        bos = bos[:limit]
        return bos + ids[len(ids) - limit + len(bos) :]

    async def _steps(
        self, prompt: EncodedPrompt, options: GenerationOptions
    ) -> AsyncGenerator[GenerationStep]:
        has_begun = False
        generation = self._context.gateway.generate(TokenIds(prompt.token_ids), [], options)
        try:
            async with aclosing(generation) as events:
                async for event in events:
                    has_begun = True
                    if isinstance(event, GenerationStep):
                        yield event
        except OverloadedError as error:
            if has_begun:  # an OverloadedError would have the prompt answered a second time
                raise UnavailableError(str(error)) from None
            raise
