"""The vLLM backend: picks a server for each request, and turns its outputs into steps."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import AsyncExitStack
from functools import partial

import httpx

from mmstitch.errors import IncompatibleError, MmstitchError, SetupError
from mmstitch.models.model import Model
from mmstitch.models.tokenizer_file import load_tokenizer
from mmstitch.runtime.serving import join_address
from mmstitch.settings import BackendSettings
from mmstitch_gateway.backends.base import Backend, BackendCapabilities
from mmstitch_gateway.backends.events import GenerationStep
from mmstitch_gateway.backends.request import GenerationRequest
from mmstitch_gateway.backends.vllm.connection import VllmConnection
from mmstitch_gateway.backends.vllm.families import vllm_input
from mmstitch_gateway.backends.vllm.generation import StartedStream, VllmGeneration
from mmstitch_gateway.backends.vllm.outputs import sampling_in_effect, step_from_output
from mmstitch_gateway.backends.vllm.requests import conversation_key, render_request
from mmstitch_gateway.backends.vllm.server import VllmServer
from mmstitch_gateway.replicas.members import PoolTarget
from mmstitch_gateway.replicas.pool import PoolPolicy, ReplicaPool

logger = logging.getLogger(__name__)

# A server that has not passed the handshake gets no request: a wrong one can crash its engine.
_POLICY = PoolPolicy(tries_unhealthy=False, raises_last_error=True)
_FIRST_CHECK_SECONDS = 5
_POLL_SECONDS = 0.02


class VllmBackend(Backend):
    """A backend of stock vLLM servers. A conversation stays on one, for its prefix cache."""

    capabilities = BackendCapabilities(
        passthrough_fields=True, tool_calls=True, model_names=True, batch_size=256
    )
    default_max_generations = 1024

    def __init__(self, model: Model, settings: BackendSettings) -> None:
        self._name = model.checkpoint.name
        self._checkpoint = model.checkpoint
        self._checkpoint_context_length = model.family.context_length
        self._input_format = vllm_input(model.family_name)
        transport: str = settings.backend_transport
        if self._input_format.refuses_inline and transport == "inline":
            raise SetupError(
                "this model cannot use --backend-transport inline: vLLM would give its images the "
                "positions of text. Use the connector."
            )
        if self._input_format.needs_connector and transport == "inline":
            logger.warning(
                "inline, this model is exact only on vLLM 0.32 with VLLM_USE_V2_MODEL_RUNNER=0: "
                "other servers do not attend to its images as images. Use the connector."
            )
        elif self._input_format.needs_connector:
            transport = "connector"
        self._always_uses_connector = (
            self._input_format.needs_connector and transport == "connector"
        )
        self.servers = _server_pool(settings, settings.backend_model or self._name, transport)
        added_tokens = load_tokenizer(model.checkpoint).get_added_tokens_decoder()
        self._special_ids = {token_id for token_id, token in added_tokens.items() if token.special}

    @property
    def context_length(self) -> int:
        lengths = (server.models.context_length for server in self.servers.healthy)
        return min(filter(None, lengths), default=self._checkpoint_context_length)

    @property
    def other_model_names(self) -> Sequence[str]:
        names: set[str] = set()
        for server in self.servers.healthy:
            names.update(server.models.names)
        return sorted(names - {self._name})

    @property
    def engine_version(self) -> str | None:
        return next(filter(None, (server.version for server in self.servers.healthy)), None)

    async def start(self) -> None:
        """Fail the start if the servers answer, and none of them is set up for us."""
        await self.servers.members.start()
        deadline = time.monotonic() + _FIRST_CHECK_SECONDS
        while not self.servers.is_checked and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
        try:
            self.servers.require_healthy()
        except IncompatibleError as error:
            raise SetupError(str(error)) from None
        except MmstitchError:
            pass  # they may still be starting

    def require_healthy(self) -> None:
        self.servers.require_healthy()

    async def close(self) -> None:
        await self.servers.members.close()

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[GenerationStep]:
        fields = render_request(request)
        # A server may know our model by another name, so only other names are sent as they are.
        adapter = None if request.options.model == self._name else request.options.model
        generation = VllmGeneration(
            request,
            input_format=self._input_format,
            checkpoint=self._checkpoint,
            always_uses_connector=self._always_uses_connector,
            special_ids=self._special_ids,
        )
        async with AsyncExitStack() as stack:

            async def begin(server: VllmServer) -> StartedStream:
                model = adapter or server.models.base_name
                outputs = generation.outputs(server, fields | {"model": model})
                first = await anext(outputs)
                generation.has_answered = True
                stack.enter_context(self.servers.members.using(server))
                stack.push_async_callback(outputs.aclose)
                return first, outputs

            # An adapter is only preferred: a server may have loaded it since its last check.
            first, rest = await self.servers.with_failover(
                conversation_key(request),
                begin,
                prefer=lambda server: adapter in server.models.names,
            )
            step = step_from_output(first, fields, request)
            step.prompt_token_ids = request.tokenized.token_ids
            step.sampling = sampling_in_effect(generation.sampling_params)
            yield step
            async for output in rest:
                yield step_from_output(output, fields, request)


def _server_pool(settings: BackendSettings, model: str, transport: str) -> ReplicaPool[VllmServer]:
    def connect(url: httpx.URL, address: str) -> VllmServer:
        connection = VllmConnection(url, address, settings.backend_api_key)
        return VllmServer(connection, model, transport)

    targets = []
    for url in map(httpx.URL, settings.backend_url):
        default_port = 443 if url.scheme == "https" else 80
        host_port = join_address(url.raw_host.decode(), url.port or default_port)
        targets.append(PoolTarget(host_port, partial(connect, url), url.path))
    return ReplicaPool("backend", targets, _POLICY)
