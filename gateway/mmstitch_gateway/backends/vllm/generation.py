"""One request on a vLLM server, in up to three calls.

1. Render turns the client's request into vLLM's sampling parameters, grammar and parser state.
2. Generate runs the model on our token IDs and embeddings.
3. Derender parses tool calls and reasoning, on a server whose generate route cannot.
"""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, contextmanager, nullcontext
from functools import partial

from mmstitch.errors import BackendError, InvalidRequestError, UnavailableError
from mmstitch.models.checkpoint import Checkpoint
from mmstitch.types.results import Embedding, EmbeddingHeader
from mmstitch_gateway.backends.request import GenerationRequest
from mmstitch_gateway.backends.vllm import bodies
from mmstitch_gateway.backends.vllm.connection import DERENDER, RENDER, RENDER_COMPLETION
from mmstitch_gateway.backends.vllm.derender import Derenderer
from mmstitch_gateway.backends.vllm.failures import (
    BrokenConnectionError,
    EngineDiedError,
    UnreachableError,
)
from mmstitch_gateway.backends.vllm.families import VllmInput
from mmstitch_gateway.backends.vllm.items import MultimodalItem, items_of
from mmstitch_gateway.backends.vllm.requests import is_completion
from mmstitch_gateway.backends.vllm.server import VllmServer
from mmstitch_gateway.json_object import JsonObject
from mmstitch_gateway.metrics import INLINE_REPEATS
from mmstitch_gateway.replicas.replica import REPLICA_ERRORS, ReplicaDiedError, TryNextReplica
from mmstitch_gateway.replicas.watchdog import ReplicaHungError

logger = logging.getLogger(__name__)

StartedStream = tuple[JsonObject, AsyncGenerator[JsonObject]]  # the first output, and the rest

# Render leaves out a value that equals this default, which generate would then take for no limit.
_DEFAULT_MAX_TOKENS = 16
_MAX_LOGPROBS = 20  # vLLM's default limit
_ANSWER_LIMITS = ("max_tokens", "max_completion_tokens")


class VllmGeneration:
    """One request's attempts on vLLM servers."""

    def __init__(
        self,
        request: GenerationRequest,
        *,
        input_format: VllmInput,
        checkpoint: Checkpoint,
        always_uses_connector: bool,
        special_ids: set[int],
    ) -> None:
        self._prompt = request.tokenized
        self._media = request.media
        self._options = request.options
        self._is_completion = is_completion(request)
        self._input_format = input_format
        self._checkpoint = checkpoint
        self._always_uses_connector = always_uses_connector
        self._special_ids = special_ids
        self.sampling_params: JsonObject = {}  # of the last attempt
        self.has_answered = False  # once an output has gone out, no other server can take over

    async def outputs(self, server: VllmServer, fields: JsonObject) -> AsyncGenerator[JsonObject]:
        """The generate route's outputs. Before the first, it may raise TryNextReplica."""
        # Render comes first, so that a request that vLLM refuses costs no encode.
        try:
            rendered = await self._render(server, fields)
        except InvalidRequestError as error:
            if self._options.needs_tool_parser or "--tool-call-parser" not in str(error):
                raise
            fields = fields | {"tool_choice": "none"}
            rendered = await self._render(server, fields)
        derenderer = self._choose_parsing(server, fields, rendered)
        async with aclosing(self._generate(server, rendered)) as outputs:
            if derenderer is None:
                async for output in outputs:
                    yield output
            elif self._options.stream:
                async with aclosing(derenderer.stream(outputs)) as parsed:
                    async for output in parsed:
                        yield output
            else:
                yield await derenderer.whole(await anext(outputs))

    async def _render(self, server: VllmServer, fields: JsonObject) -> JsonObject:
        """The generate request that vLLM makes of `fields`, with our token IDs as its prompt."""
        fields = fields | self._cut_limits(server, fields)
        with self._failing_over(server, reaches_engine=False):
            if self._is_completion:
                rendered = await self._render_completion(server, fields)
            else:
                our_prompt = {"kv_transfer_params": {"prompt_token_ids": self._prompt.token_ids}}
                rendered = await server.connection.call(RENDER, fields | our_prompt)
        rendered["token_ids"] = self._prompt.token_ids  # equal, and so held only once
        self.sampling_params = rendered["sampling_params"]
        self.sampling_params.setdefault("max_tokens", _DEFAULT_MAX_TOKENS)
        _list_requested_logprobs(self.sampling_params)
        if self._options.stream:
            stream_options = rendered["stream_options"] or {}
            rendered["stream_options"] = stream_options | {"include_usage": True}
        return rendered

    async def _render_completion(self, server: VllmServer, fields: JsonObject) -> JsonObject:
        our_prompt = {"prompt": self._prompt.token_ids}
        rendered = await server.connection.call(RENDER_COMPLETION, fields | our_prompt)
        # A completion lists the chosen token beside the likeliest ones. Generate lists it in the
        # place of the last of them, so it is asked for one more.
        sampling_params = rendered["sampling_params"]
        if 0 < (sampling_params.get("logprobs") or 0) < _MAX_LOGPROBS:
            sampling_params["logprobs"] += 1
        return rendered

    def _cut_limits(self, server: VllmServer, fields: JsonObject) -> JsonObject:
        """The request's limits on its answer, cut to what the context leaves. vLLM would refuse."""
        context_length = server.models.context_length
        if context_length is None:
            return {}
        room = context_length - len(self._prompt.token_ids)
        names = ("max_tokens",) if self._is_completion else _ANSWER_LIMITS
        return {name: room for name in names if (fields.get(name) or 0) > room}

    def _choose_parsing(
        self, server: VllmServer, fields: JsonObject, rendered: JsonObject
    ) -> Derenderer | None:
        """Set the output mode in `rendered`. Returns a derenderer if parsing is left to us."""
        sampling_params = rendered["sampling_params"]
        rendered["output_mode"] = "text"
        if not self._options.parse_output:
            sampling_params["skip_special_tokens"] = self._options.sampling.skip_special_tokens
            return None
        can_parse = server.parses_streams or not self._options.stream
        if rendered.get("parse_context") and can_parse:  # from 0.33 on, as it generates
            rendered["output_mode"] = "derender"
            return None
        has_tools = fields.get("tools") and fields.get("tool_choice") != "none"
        if not (has_tools or rendered.get("reasoning_parser_kwargs")):
            return None
        skips_special = sampling_params.get("skip_special_tokens", True)
        skipped_ids = self._special_ids if skips_special else set()
        post = partial(self._derender, server)
        return Derenderer(post, fields, self._prompt.token_ids, skipped_ids)

    async def _derender(self, server: VllmServer, body: bytes) -> JsonObject:
        failing_over = self._failing_over(server, reaches_engine=False)
        with nullcontext() if self.has_answered else failing_over:
            async with server.derender_slots:
                return await server.connection.call(DERENDER, body)

    async def _generate(
        self, server: VllmServer, rendered: JsonObject
    ) -> AsyncGenerator[JsonObject]:
        begun = await self._begin_by_reference(server, rendered)
        if begun is None:
            begun = await self._begin_inline(server, rendered)
        first, rest = begun
        async with aclosing(rest):
            yield first
            async for output in rest:
                yield output

    async def _begin_by_reference(
        self, server: VllmServer, rendered: JsonObject
    ) -> StartedStream | None:
        """Have the connector fetch the embeddings. None if they must be sent in the request."""
        if not server.uses_connector:
            return None
        references = await self._media.references(allow_direct=server.fetches_directly)
        # Encoding takes time, in which the server may have restarted without its connector.
        if not references or not server.uses_connector or server.problem:
            return None
        body = bodies.by_reference(rendered, self._items(references))
        try:
            return await self._begin(server, body, rendered["stream"])
        except BackendError:  # vLLM does not say whether it was the connector that failed
            logger.warning(
                "repeating a request inline: %s may lack its entries", server.connection.name
            )
            INLINE_REPEATS.inc()
            return None

    async def _begin_inline(self, server: VllmServer, rendered: JsonObject) -> StartedStream:
        """Send the embeddings in the request."""
        async with AsyncExitStack() as stack:
            prepared = await stack.enter_async_context(self._media.embeddings())
            body = await self._body_with_values(server, rendered, prepared.embeddings)
            # An answer that is not streamed may take minutes. Free the embeddings once sent.
            body.on_sent = stack.aclose
            del prepared
            return await self._begin(server, body, rendered["stream"])

    async def _body_with_values(
        self, server: VllmServer, rendered: JsonObject, embeddings: Sequence[Embedding]
    ) -> bodies.GenerateBody:
        items = self._items(embeddings)
        if not (self._always_uses_connector and items):
            return bodies.inline(rendered, items, self._input_format)
        body = await asyncio.to_thread(bodies.enclosed, rendered, items)
        if server.problem:  # it may have restarted without its connector
            raise TryNextReplica(UnavailableError(str(server.problem)))
        return body

    def _items(self, embeddings: Sequence[EmbeddingHeader]) -> list[MultimodalItem]:
        return items_of(self._prompt, embeddings, self._input_format, self._checkpoint)

    async def _begin(
        self, server: VllmServer, body: bodies.GenerateBody, stream: bool
    ) -> StartedStream:
        """Send a generate request, and wait for its first output."""
        outputs = server.connection.generate(body, stream, self._options.data_parallel_rank)
        with self._failing_over(server, reaches_engine=True):
            first = await anext(outputs)
        return first, outputs

    @contextmanager
    def _failing_over(self, server: VllmServer, *, reaches_engine: bool) -> Iterator[None]:
        """Turn a vLLM server's failure into TryNextReplica.

        Put it around calls to vLLM alone: if an encoder fails, another vLLM server is no help.
        """
        try:
            yield
        except REPLICA_ERRORS as error:
            if isinstance(error, UnreachableError):
                server.mark_unhealthy(error)
            # It may only have closed an idle connection, or be back by the time others have failed.
            may_try_again = isinstance(error, BrokenConnectionError | ReplicaHungError)
            cause = error
            if reaches_engine and isinstance(error, BrokenConnectionError | EngineDiedError):
                cause = ReplicaDiedError(str(error))
            raise TryNextReplica(cause, may_try_again=may_try_again) from None


def _list_requested_logprobs(sampling_params: JsonObject) -> None:
    """Make the generate route answer `logprob_token_ids`.

    It lists only `logprobs` entries, the chosen token's first, and `logprobs` must equal the number
    of IDs. Repeating one ID makes room for the chosen token.
    """
    ids = sampling_params.get("logprob_token_ids")
    if ids:
        sampling_params["logprob_token_ids"] = [*ids, ids[-1]]
        sampling_params["logprobs"] = len(ids) + 1
