"""Runs a job on vLLM: render for the settings, then generate with our token IDs and rows."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, contextmanager
from typing import Any

from mmstitch.errors import (
    BackendError,
    IncompatibleError,
    MmstitchError,
    OverloadedError,
    UnavailableError,
)
from mmstitch.models.model import Model
from mmstitch.models.tokenizer_file import load_tokenizer
from mmstitch.settings import BackendSettings
from mmstitch.types.prompt import Sampling
from mmstitch.types.results import FinishReason, TextDelta
from mmstitch_gateway.backends.base import Backend, Body, ChatOptions
from mmstitch_gateway.backends.vllm import bodies
from mmstitch_gateway.backends.vllm.choices import as_chat_part
from mmstitch_gateway.backends.vllm.connection import RENDER, Connection
from mmstitch_gateway.backends.vllm.derender import Derenderer
from mmstitch_gateway.backends.vllm.failures import UnreachableError
from mmstitch_gateway.backends.vllm.families import vllm_input
from mmstitch_gateway.backends.vllm.items import Item, items_of
from mmstitch_gateway.backends.vllm.pool import Pool
from mmstitch_gateway.backends.vllm.requests import chat_request, conversation_key, sampling_fields
from mmstitch_gateway.backends.vllm.server import Server
from mmstitch_gateway.job import Job
from mmstitch_gateway.metrics import FAILOVERS, INLINE_REPEATS

logger = logging.getLogger(__name__)

# Render leaves out a value that equals this default, which generate would then take for no limit.
_DEFAULT_MAX_TOKENS = 16


class _ServerLost(Exception):
    """A server could not begin an answer. Unlike an encoder's failure, the next one may."""

    def __init__(self, cause: MmstitchError, had_the_request: bool) -> None:
        self.cause, self.had_the_request = cause, had_the_request


class VllmBackend(Backend):
    default_max_generations = 1024
    takes_all_fields = True

    def __init__(self, model: Model, settings: BackendSettings) -> None:
        self._name, self._family = model.checkpoint.name, model.family
        self._form = vllm_input(model.family_name)
        transport = settings.backend_transport
        if self._form.needs_connector and transport == "inline":
            logger.warning(
                "inline, this model is exact only on vLLM 0.32 with VLLM_USE_V2_MODEL_RUNNER=0: "
                "other servers do not attend to its images as images. Use the connector."
            )
        elif self._form.needs_connector:
            transport = "connector"
        self._needs_connector = self._form.needs_connector and transport != "inline"
        self._pool = Pool(settings.backend_model or self._name, transport, settings)
        added = load_tokenizer(model.checkpoint).get_added_tokens_decoder()
        self._special = {number for number, token in added.items() if token.special}

    @property
    def context_length(self) -> int:
        lengths = (server.catalogue.context_length for server in self._pool.serving)
        return min(filter(None, lengths), default=self._family.context_length)

    @property
    def other_names(self) -> Sequence[str]:
        return sorted({n for s in self._pool.serving for n in s.catalogue.names} - {self._name})

    async def check(self, timeout: float) -> None:
        await self._pool.check(timeout)

    async def close(self) -> None:
        await self._pool.close()

    async def generate(
        self, job: Job, sampling: Sampling, adapter: str | None
    ) -> AsyncGenerator[TextDelta | FinishReason]:
        fields = sampling_fields(sampling) | {"model": adapter, "stream": True}
        async with aclosing(self._outputs(job, fields, parse=False)) as outputs:
            async for output in outputs:
                for choice in output["choices"]:
                    yield TextDelta(choice["text"], choice["token_ids"])
                    if (reason := choice["finish_reason"]) in tuple(FinishReason):
                        yield FinishReason(reason)
                    elif reason:
                        raise BackendError(f"vLLM ended the answer with {reason!r}")

    async def chat(self, job: Job, options: ChatOptions) -> AsyncGenerator[Body]:
        fields = {**options.fields, "stream": options.stream}
        named = {"model": fields["model"]} if fields.get("model") else {}
        ids = {"prompt_token_ids": job.prompt.token_ids} if fields.get("return_token_ids") else {}
        async with aclosing(self._outputs(job, fields, parse=True)) as outputs:
            async for output in outputs:
                yield as_chat_part(output, fields, options.stream) | named | ids
                ids = {}

    async def _outputs(
        self, job: Job, fields: Mapping[str, Any], parse: bool
    ) -> AsyncGenerator[Body]:
        """From the conversation's own server, or from the next that can begin an answer."""
        chat = chat_request(job.source, job.namespace, fields)
        name = None if fields.get("model") == self._name else fields.get("model")
        key = conversation_key(job.source, job.prompt, job.namespace, fields)
        deaths = 0
        for attempt, server in enumerate(self._pool.ranked(key, name)):
            FAILOVERS.labels("backend").inc(attempt > 0)
            server.calls += 1
            try:
                named = chat | {"model": name or server.catalogue.model}
                async with aclosing(self._ask(server, job, named, parse)) as outputs:
                    async for output in outputs:
                        yield output
                return
            except _ServerLost as lost:
                cause = lost.cause
                if isinstance(cause, UnreachableError):
                    server.fail(UnreachableError(str(cause)))
                    deaths += lost.had_the_request
                if deaths > 1:  # the request itself may be what ends them
                    break
            finally:
                server.calls -= 1
        raise cause

    async def _ask(self, server: Server, job: Job, chat: Body, parse: bool) -> AsyncGenerator[Body]:
        connection, ids = server.connection, job.prompt.token_ids
        # First, so that a request that vLLM refuses costs no encode.
        with _beginning(had_the_request=False):
            ours = {"kv_transfer_params": {"prompt_token_ids": ids}}
            request = await connection.call(RENDER, chat | ours)
        request["sampling_params"].setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
        request["output_mode"] = "text"
        if chat["stream"]:
            request["stream_options"] = (request["stream_options"] or {}) | {"include_usage": True}

        has_tools = chat.get("tools") and chat.get("tool_choice") != "none"
        derenderer = None
        if not parse:
            request["sampling_params"]["skip_special_tokens"] = chat["skip_special_tokens"]
        elif request.get("parse_context"):
            request["output_mode"] = "derender"
        elif has_tools or request.get("reasoning_parser_kwargs"):
            is_skipping = request["sampling_params"].get("skip_special_tokens", True)
            derenderer = Derenderer(connection, chat, ids, self._special if is_skipping else set())

        outputs = self._generate(server, job, request)
        async with aclosing(outputs):
            if derenderer and not chat["stream"]:
                yield await derenderer.whole(await anext(outputs))
                return
            async with aclosing(derenderer.stream(outputs) if derenderer else outputs) as parsed:
                async for output in parsed:
                    yield output

    async def _generate(self, server: Server, job: Job, request: Body) -> AsyncGenerator[Body]:
        connection, form = server.connection, self._form
        begun = None
        headers = await job.stored(server.fetches_directly) if server.uses_connector else None
        # Encoding takes time, in which the server may have come back without its connector.
        if headers and server.uses_connector and not server.problem:
            body = bodies.by_reference(request, items_of(job.prompt, headers, form))
            try:
                begun = await _begin(connection, body, request["stream"])
            except BackendError:  # vLLM does not say that it was the connector
                logger.warning(
                    "repeating a request inline: %s may lack its entries", connection.name
                )
                INLINE_REPEATS.inc()
        if not begun:
            async with AsyncExitStack() as held:
                rows = (await held.enter_async_context(job.embeddings())).embeddings
                body = await self._with_rows(server, request, items_of(job.prompt, rows, form))
                body.on_sent = held.aclose  # an answer that is not streamed may take minutes
                del rows
                begun = await _begin(connection, body, request["stream"])
        first, rest = begun
        async with aclosing(rest):
            yield first
            async for output in rest:
                yield output

    async def _with_rows(
        self, server: Server, request: Body, items: Sequence[Item]
    ) -> bodies.GenerateBody:
        if not (self._needs_connector and items):
            return bodies.inline(request, items, self._form)
        body = await asyncio.to_thread(bodies.enclosed, request, items)
        if server.problem:  # it may have come back without its connector
            raise _ServerLost(UnavailableError(str(server.problem)), had_the_request=False)
        return body


async def _begin(
    connection: Connection, body: bodies.GenerateBody, stream: bool
) -> tuple[Body, AsyncGenerator[Body]]:
    """The first output, and the rest. Until the first, a request can be sent again."""
    outputs = connection.generate(body, stream)
    with _beginning(had_the_request=True):
        return await anext(outputs), outputs


@contextmanager
def _beginning(had_the_request: bool) -> Iterator[None]:
    try:
        yield
    except (UnavailableError, OverloadedError, IncompatibleError) as error:
        raise _ServerLost(error, had_the_request) from None
