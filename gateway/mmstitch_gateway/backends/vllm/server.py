"""One vLLM server as a replica: its health, the models that it serves, and its connector."""

import asyncio
import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from mmstitch.cache.references import DIRECT_PROTOCOL, PROTOCOL
from mmstitch.errors import IncompatibleError, InvalidRequestError, MmstitchError, UnavailableError
from mmstitch.runtime.supervision import report_failure, supervised
from mmstitch_gateway.backends.vllm import handshake
from mmstitch_gateway.backends.vllm.connection import VllmConnection
from mmstitch_gateway.json_object import JsonObject
from mmstitch_gateway.replicas.replica import Replica

logger = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 300  # it waits in vLLM's queue like any request
# The longest wait for the version, or with the transport auto for the connector.
_OPTIONAL_PROBE_SECONDS = 2
_CONNECTOR_RETRY_SECONDS = 10
# vLLM parses on one thread, so more calls at once would only take more sockets.
_CONCURRENT_DERENDERS = 32


@dataclass(frozen=True, kw_only=True)
class ServedModels:
    """What a server's /v1/models says."""

    base_name: str  # the server's name for our model
    names: tuple[str, ...] = ()  # that one, its aliases, and its LoRA adapters
    context_length: int | None = None


class VllmServer(Replica):
    """One vLLM server. It is healthy from a successful handshake until its next failure."""

    def __init__(self, connection: VllmConnection, model: str, transport: str) -> None:
        """`transport` is how embeddings are to reach it: "inline", "connector" or "auto"."""
        super().__init__(connection.name, connection.watchdog)
        self.connection = connection
        self.models = ServedModels(base_name=model)
        self.version: str | None = None  # of vLLM, as of the last handshake
        self.derender_slots = asyncio.Semaphore(_CONCURRENT_DERENDERS)
        self._model = model
        self._transport = transport
        self._connector_protocols: Collection[int] = ()
        self._handshake_task: asyncio.Task[None] | None = None
        self._connector_task: asyncio.Task[None] | None = None

    @property
    def parses_streams(self) -> bool:
        """Whether generate parses tool calls in a stream too. 0.33 offers to, and then refuses."""
        return not (self.version or "").startswith("0.33.")

    @property
    def uses_connector(self) -> bool:
        """Whether it can read embeddings from Redis, so that we send only references."""
        return PROTOCOL in self._connector_protocols

    @property
    def fetches_directly(self) -> bool:
        """Whether its connector can fetch a new entry from the encoder."""
        return DIRECT_PROTOCOL in self._connector_protocols

    async def close(self) -> None:
        self._cancel_handshake()
        await self.connection.close()

    def mark_unhealthy(self, problem: MmstitchError) -> None:
        """It may restart with other flags, so it gets no request until a new handshake."""
        super().mark_unhealthy(problem)
        self._connector_protocols = ()
        self._cancel_handshake()

    async def check(self) -> None:
        """List its models, and start a handshake if it needs one. That outlasts the check."""
        self.models = self._read_models(await self.connection.list_models())
        if self.problem and self._handshake_task is None:
            self._handshake_task = asyncio.create_task(self._handshake())

    def _read_models(self, reply: JsonObject) -> ServedModels:
        cards = reply.get("data", [])
        base_cards = [card for card in cards if not card.get("parent")]  # adapters have a parent
        wanted = PurePosixPath(self._model)
        for card in base_cards:
            if wanted in (PurePosixPath(card["id"]), PurePosixPath(card.get("root") or "")):
                return ServedModels(
                    base_name=card["id"],
                    names=tuple(listed["id"] for listed in cards),
                    context_length=card.get("max_model_len"),
                )
        served = ", ".join(repr(card["id"]) for card in base_cards) or "no model"
        raise IncompatibleError(
            f"{self.connection.name} serves {served}, not {self._model!r}; "
            "if that is the same checkpoint, give its name with --backend-model"
        )

    async def _handshake(self) -> None:
        problem: MmstitchError | None = None
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await self._probe()
        except TimeoutError:
            problem = UnavailableError(f"{self.name} lists its models, but generates nothing")
        except InvalidRequestError as error:
            problem = IncompatibleError(f"{self.name} refuses our requests: {error}")
        except MmstitchError as error:
            problem = error
        except Exception:
            report_failure("handshake")
            problem = IncompatibleError(f"{self.name} does not answer as vLLM does")
        self._handshake_task = None
        if problem:
            self.mark_unhealthy(problem)
        else:
            self.mark_healthy()
            self._log_transport()

    async def _probe(self) -> None:
        model = self.models.base_name
        await handshake.require_rendering(self.connection, model)
        await handshake.require_multimodal_items(self.connection, model)
        with suppress(TimeoutError):
            async with asyncio.timeout(_OPTIONAL_PROBE_SECONDS):
                self.version = await self.connection.version()
        if self._transport == "auto":
            self._connector_task = supervised("connector probe", self._look_for_connector)
            await asyncio.wait([self._connector_task], timeout=_OPTIONAL_PROBE_SECONDS)
        elif self._transport == "connector":
            self._connector_protocols = await handshake.connector_protocols(self.connection, model)
            if not self.uses_connector:
                raise IncompatibleError(
                    f"{self.name} must be started with an --ec-transfer-config that loads "
                    "mmstitch_vllm; docs/backends.md says when --backend-transport inline will do"
                )

    async def _look_for_connector(self) -> None:
        """Probe until the server says whether it has the connector. It serves inline meanwhile."""
        while True:
            try:
                self._connector_protocols = await handshake.connector_protocols(
                    self.connection, self.models.base_name
                )
                break
            except MmstitchError as error:
                logger.warning("cannot tell whether %s has the connector: %s", self.name, error)
            await asyncio.sleep(_CONNECTOR_RETRY_SECONDS)
        if self.uses_connector and not self.problem:
            self._log_transport()

    def _log_transport(self) -> None:
        logger.info("%s serves, %s", self.name, "by connector" if self.uses_connector else "inline")

    def _cancel_handshake(self) -> None:
        for task in (self._handshake_task, self._connector_task):
            if task:
                task.cancel()
        self._handshake_task = None
        self._connector_task = None
