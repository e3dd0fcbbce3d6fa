"""One vLLM server: whether it is up, what it serves, and whether it has what we need."""

import asyncio
import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePosixPath

from mmstitch.cache.references import DIRECT_PROTOCOL, PARAMETER, PROTOCOL
from mmstitch.errors import (
    BackendError,
    IncompatibleError,
    InvalidRequestError,
    MmstitchError,
    UnavailableError,
)
from mmstitch_gateway.backends.base import Body
from mmstitch_gateway.backends.vllm.connection import (
    GENERATE,
    MODELS,
    RENDER,
    Connection,
)
from mmstitch_gateway.backends.vllm.failures import UnreachableError

logger = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 300  # it waits in vLLM's queue like any request
_MOST_SILENCES = 3
_NO_TOKEN = 2**31 - 1


@dataclass(frozen=True)
class Catalogue:
    model: str  # the server's name for our model
    names: tuple[str, ...]  # with its other names, and its LoRA adapters
    context_length: int | None


class Server:
    def __init__(self, connection: Connection, model: str, transport: str) -> None:
        self.connection = connection
        self.problem: MmstitchError | None = UnavailableError(f"{connection.name} is not checked")
        self.catalogue = Catalogue(model, (), 0)
        self._protocols: Collection[int] = ()  # that its connector speaks
        self.calls = 0  # under way
        self._model, self._transport = model, transport
        self._silences = 0  # checks in a row that ran out of time
        self._handshake: asyncio.Task[None] | None = None

    @property
    def uses_connector(self) -> bool:
        return PROTOCOL in self._protocols

    @property
    def fetches_directly(self) -> bool:
        """Whether its connector can fetch a new entry from the encoder."""
        return DIRECT_PROTOCOL in self._protocols

    async def close(self) -> None:
        self._forget()
        await self.connection.close()

    def fail(self, error: MmstitchError) -> None:
        """It may come back with other flags, so it gets no request until a new handshake."""
        if type(error) is not type(self.problem):
            is_wrong = isinstance(error, IncompatibleError)
            logger.log(logging.ERROR if is_wrong else logging.WARNING, "%s", error)
        self.problem = error
        self._protocols = ()
        self._forget()

    async def check(self, timeout: float) -> None:
        """Sets `problem`. One slow check does not: that is also how load looks."""
        try:
            async with asyncio.timeout(timeout):
                self.catalogue = self._read_catalogue(await self.connection.call(MODELS))
        except TimeoutError:
            self._silences += 1
            if self._silences >= _MOST_SILENCES:
                self.fail(UnreachableError(f"{self.connection.name} does not answer"))
        except MmstitchError as error:
            self.fail(error)
        else:
            self._silences = 0
            if self.problem:
                self._handshake = self._handshake or asyncio.create_task(self._shake())
                await asyncio.wait([self._handshake], timeout=timeout)

    def _forget(self) -> None:
        if self._handshake:
            self._handshake.cancel()
        self._handshake = None

    def _read_catalogue(self, reply: Body) -> Catalogue:
        cards = reply.get("data", [])
        models = [card for card in cards if not card.get("parent")]
        wanted = PurePosixPath(self._model)
        for card in models:
            if wanted in (PurePosixPath(card["id"]), PurePosixPath(card.get("root") or "")):
                names = tuple(card["id"] for card in cards)
                return Catalogue(card["id"], names, card.get("max_model_len"))
        served = ", ".join(repr(card["id"]) for card in models) or "no model"
        raise IncompatibleError(
            f"{self.connection.name} serves {served}, not {self._model!r}; "
            "if that is the same checkpoint, give its name with --backend-model"
        )

    async def _shake(self) -> None:
        name = self.connection.name
        problem: MmstitchError | None = None
        try:
            async with asyncio.timeout(_HANDSHAKE_SECONDS):
                await self._require_rendering()
                await self._require_items()
                if self._transport == "auto":  # it serves inline while the next call is queued
                    self.problem = None
                if self._transport != "inline":
                    self._protocols = await self._connector_protocols()
            if self._transport == "connector" and not self.uses_connector:
                raise IncompatibleError(
                    f"{name} must be started with an --ec-transfer-config that loads "
                    "mmstitch_vllm; docs/backends.md says when --backend-transport inline will do"
                )
        except TimeoutError:
            problem = UnavailableError(f"{name} lists its models, but generates nothing")
        except MmstitchError as error:
            problem = error
        self._handshake = None
        if isinstance(problem, InvalidRequestError):
            problem = IncompatibleError(f"{name} refuses our requests: {problem}")
        if problem:
            self.fail(problem)
        else:
            self.problem = None
            logger.info("%s serves, %s", name, "by connector" if self.uses_connector else "inline")

    async def _require_rendering(self) -> None:
        request = {
            "model": self.catalogue.model,
            "messages": [{"role": "user", "content": ""}],
            "kv_transfer_params": {"prompt_token_ids": [0]},
        }
        if (await self.connection.call(RENDER, request)).get("token_ids") != [0]:
            raise IncompatibleError(f"{self.connection.name} is older than vLLM 0.32")

    async def _require_items(self) -> None:
        """A wrong item can kill the engine, so this one is refused either way: we read why."""
        features = {
            "mm_hashes": {"image": ["probe"]},
            "mm_placeholders": {"image": [{"offset": 0, "length": 1}]},
        }
        try:
            await self._generate(token_ids=[0, _NO_TOKEN], features=features)
        except (InvalidRequestError, BackendError) as error:
            if "encoder cache" in str(error):
                raise IncompatibleError(
                    f"{self.connection.name} takes text alone; start it with --enable-mm-embeds"
                ) from None

    async def _connector_protocols(self) -> Collection[int]:
        # A prompt of one token ends the engine of a Qwen3.5 on a CPU.
        reply = await self._generate(token_ids=[0, 0], ec_transfer_params={PARAMETER: {}})
        greeting = (reply.get("ec_transfer_params") or {}).get(PARAMETER, {})
        return tuple(greeting.get("protocols", ()))

    async def _generate(self, **fields: object) -> Body:
        request = {"model": self.catalogue.model, "sampling_params": {"max_tokens": 1}, **fields}
        return await self.connection.call(GENERATE, request)
