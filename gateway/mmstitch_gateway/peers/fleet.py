"""The encoder replicas: who they are, who owns an image, and who is next when that one fails."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from mmstitch.errors import (
    IncompatibleError,
    MmstitchError,
    OverloadedError,
    UnavailableError,
    UnknownImageError,
)
from mmstitch.images.intake import Upload
from mmstitch.layout import Size
from mmstitch.model import ModelIdentity
from mmstitch.prompt import Image
from mmstitch.results import Dtype, Embedding, ImageReport
from mmstitch.serving import join_address
from mmstitch_gateway.peers.encoder import EncoderPeer
from mmstitch_gateway.peers.ranking import rank

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_RETIRE_SECONDS = 300


class Fleet:
    def __init__(self, targets: Sequence[str], identity: ModelIdentity) -> None:
        self._identity = identity
        self._addresses: dict[str, set[str]] = {target: set() for target in targets}
        self._peers: dict[str, EncoderPeer] = {}
        self._retiring: set[asyncio.Task[None]] = set()
        self.itemsize = Dtype.FLOAT32.itemsize  # of the widest dtype that a replica sends

    async def close(self) -> None:
        for task in self._retiring:
            task.cancel()
        await asyncio.gather(*(peer.close() for peer in self._peers.values()))

    async def check(self, timeout: float) -> None:
        """Look the replicas up anew. Raises unless one of them can serve."""
        await self._refresh()
        checks = (peer.check(timeout) for peer in self._peers.values())
        results = await asyncio.gather(*checks, return_exceptions=True)
        if dtypes := [result for result in results if isinstance(result, Dtype)]:
            self.itemsize = max(dtype.itemsize for dtype in dtypes)
            return
        raise self._most_telling([r for r in results if isinstance(r, MmstitchError)])

    async def size(self, namespace: str, sha256: str) -> Size | None:
        sizes = await self._ask(sha256, lambda peer: peer.lookup(namespace, [sha256]))
        return sizes.get(sha256)

    async def embed(
        self, namespace: str, sha256: str, upload: Upload | None
    ) -> tuple[Embedding, ImageReport]:
        """The hash goes first, and the bytes only on a miss."""

        async def probe_then_upload(peer: EncoderPeer) -> tuple[Embedding, ImageReport]:
            try:
                return await peer.encode(namespace, Image(sha256=sha256))
            except UnknownImageError:
                if upload is None:
                    raise
            return await peer.encode(namespace, Image(upload.data))

        return await self._ask(sha256, probe_then_upload)

    async def _ask(self, sha256: str, call: Callable[[EncoderPeer], Awaitable[_T]]) -> _T:
        # gRPC's own retries cover neither large requests nor streams that have begun.
        failures: list[MmstitchError] = []
        for address in rank(sha256, self._peers):
            try:
                if peer := self._peers.get(address):
                    return await call(peer)
            except (UnavailableError, OverloadedError, IncompatibleError) as error:
                logger.debug("%s did not take %s: %s", address, sha256, error)
                failures.append(error)
        raise self._most_telling(failures)

    def _most_telling(self, failures: Sequence[MmstitchError]) -> MmstitchError:
        if not failures:
            return UnavailableError(f"no address for the encoder {', '.join(self._addresses)}")
        return min(failures, key=lambda error: isinstance(error, UnavailableError))

    async def _refresh(self) -> None:
        loop = asyncio.get_running_loop()
        for target in self._addresses:
            host, _, port = target.rpartition(":")
            try:
                found = await loop.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError):
                continue  # a name server's lapse is no reason to drop replicas
            self._addresses[target] = {join_address(str(f[4][0]), int(port)) for f in found}
        current = set().union(*self._addresses.values())
        for address in current - self._peers.keys():
            self._peers[address] = EncoderPeer(address, self._identity)
        for address in self._peers.keys() - current:
            # A replica leaves the name before it stops, and may still be encoding for us.
            task = asyncio.create_task(self._peers.pop(address).close(_RETIRE_SECONDS))
            self._retiring.add(task)
            task.add_done_callback(self._retiring.discard)
