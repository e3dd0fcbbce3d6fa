"""One vLLM server as a replica: its health, the models that it serves, and its connector."""

import asyncio
import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath

from mmstitch.cache.references import DIRECT_PROTOCOL, PROTOCOL
from mmstitch.errors import IncompatibleError, InvalidRequestError, MmstitchError, UnavailableError
from mmstitch_gateway.backends.vllm import handshake
from mmstitch_gateway.backends.vllm.connection import MODELS, VllmConnection
from mmstitch_gateway.backends.vllm.failures import UnreachableError
from mmstitch_gateway.json_object import JsonObject
from mmstitch_gateway.replicas.replica import Replica

logger = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 300  # it waits in vLLM's queue like any request
_MAX_TIMEOUTS = 3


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
        self.connection = connection
        self.problem = UnavailableError(f"{connection.name} is not checked")
        self.models = ServedModels(base_name=model)
        self._model = model
        self._transport = transport
        self._connector_protocols: Collection[int] = ()
        self._timeouts_in_a_row = 0
        self._handshake_task: asyncio.Task[None] | None = None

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
        if type(problem) is not type(self.problem):
            level = logging.ERROR if isinstance(problem, IncompatibleError) else logging.WARNING
            logger.log(level, "%s", problem)
        super().mark_unhealthy(problem)
        self._connector_protocols = ()
        self._cancel_handshake()

    async def check(self, timeout: float) -> None:
        """List its models, and start a handshake if it needs one. That may outlast the check."""
        try:
            async with asyncio.timeout(timeout):
                reply = await self.connection.call(MODELS)
        except TimeoutError:
            self._timeouts_in_a_row += 1
            if self._timeouts_in_a_row < _MAX_TIMEOUTS:
                return  # a server under load is slow too
            raise UnreachableError(f"{self.connection.name} does not answer") from None
        self.models = self._read_models(reply)
        self._timeouts_in_a_row = 0
        if self.problem:
            if self._handshake_task is None:
                self._handshake_task = asyncio.create_task(self._handshake())
            await asyncio.wait([self._handshake_task], timeout=timeout)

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
        name = self.connection.name
        problem: MmstitchError | None = None
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await self._probe()
        except TimeoutError:
            problem = UnavailableError(f"{name} lists its models, but generates nothing")
        except InvalidRequestError as error:
            problem = IncompatibleError(f"{name} refuses our requests: {error}")
        except MmstitchError as error:
            problem = error
        self._handshake_task = None
        if problem:
            self.mark_unhealthy(problem)
        else:
            self.problem = None
            logger.info("%s serves, %s", name, "by connector" if self.uses_connector else "inline")

    async def _probe(self) -> None:
        model = self.models.base_name
        await handshake.require_rendering(self.connection, model)
        await handshake.require_multimodal_items(self.connection, model)
        if self._transport == "inline":
            return
        if self._transport == "auto":
            self.problem = None  # it can serve inline while the next probe waits in its queue
        self._connector_protocols = await handshake.connector_protocols(self.connection, model)
        if self._transport == "connector" and not self.uses_connector:
            raise IncompatibleError(
                f"{self.connection.name} must be started with an --ec-transfer-config that loads "
                "mmstitch_vllm; docs/backends.md says when --backend-transport inline will do"
            )

    def _cancel_handshake(self) -> None:
        if self._handshake_task:
            self._handshake_task.cancel()
        self._handshake_task = None
