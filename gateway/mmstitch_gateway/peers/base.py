"""What the clients of tokenizers and encoders share."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import ClassVar, NoReturn

import grpc

from mmstitch.errors import IncompatibleError, InvalidImageError, InvalidRequestError, MmstitchError
from mmstitch.runtime.rpc.channels import RECONNECT_SECONDS
from mmstitch.types.model_info import ModelIdentity
from mmstitch.wire.features import describe_lack
from mmstitch.wire.models import identity_to_proto
from mmstitch.wire.status import from_rpc_error, is_lost_connection
from mmstitch_gateway.replicas.pool import PoolPolicy
from mmstitch_gateway.replicas.replica import Replica, ReplicaDiedError
from mmstitch_gateway.replicas.watchdog import Watchdog

PEER_POLICY = PoolPolicy(
    # Every request names the model that it expects, so a wrong peer refuses it by itself.
    tries_unhealthy=True,
    raises_last_error=False,
    # In a rolling restart, a peer may be back while our channel to it still waits to reconnect.
    retry_seconds=1.5 * RECONNECT_SECONDS,
    retire_seconds=300,
)


class OldReaderError(InvalidImageError):
    """A peer of release 0.1 has refused a file or would misread it. A newer one may read it."""


class GrpcPeer(Replica):
    """The client of one replica of an mmstitch service, which must run the gateway's model."""

    service: ClassVar[str]

    def __init__(self, address: str, channel: grpc.aio.Channel, identity: ModelIdentity) -> None:
        name = f"the {self.service} at {address}"
        super().__init__(name, Watchdog(name))
        self.address = address
        self._channel = channel
        self._identity = identity
        self._expected_model = identity_to_proto(identity)
        # As `features`, but kept while it is away.
        self.last_features: frozenset[str] = frozenset()

    @property
    def is_release_0_1(self) -> bool:
        """Whether it has passed its last check, and declared no feature."""
        return not (self.problem or self.features)

    def mark_healthy(self) -> None:
        super().mark_healthy()
        self.last_features = self.features

    def mark_unhealthy(self, problem: MmstitchError) -> None:
        """After a lost connection it may be back as release 0.1, which drops newer fields."""
        super().mark_unhealthy(problem)
        if self._channel.get_state() is not grpc.ChannelConnectivity.READY:
            self.features = frozenset()

    def refuse(self, why: str) -> NoReturn:
        """Make the pool try the next replica. If this one is unhealthy, that is the reason."""
        if self.problem:
            raise type(self.problem)(*self.problem.args)
        raise IncompatibleError(why)

    async def close(self) -> None:
        await self._channel.close()

    def _require(self, feature: str) -> None:
        """Raises unless it has declared a feature, so that the pool tries the next replica."""
        if feature not in self.features:
            self.refuse(describe_lack(self.name, feature))

    def _explain(self, error: MmstitchError) -> MmstitchError:
        """The error of a call, with the remedy if the peer's release may be its cause."""
        if not self.is_release_0_1:
            return error
        peer = f"{self.name} is of release 0.1"
        if isinstance(error, InvalidImageError) and self.service == "encoder":
            return OldReaderError(f"{error} ({peer}: if a viewer shows the file, upgrade it)")
        if isinstance(error, InvalidRequestError) and "chat template" in str(error):
            return type(error)(f"{error} ({peer}: if vLLM takes the chat, upgrade it)")
        return error

    @asynccontextmanager
    async def _calling(self, has_work: Callable[[], bool] | None = None) -> AsyncIterator[None]:
        """Make a call within the block. Its failures, and a hang, are raised as our errors.

        A lost connection is a death if `has_work` says that the replica had been given the work.
        By default that is so if we were connected to it when the call began.
        """
        was_connected = self._channel.get_state() is grpc.ChannelConnectivity.READY
        try:
            async with self.watchdog.guard():
                yield
        except grpc.aio.AioRpcError as failure:
            error = from_rpc_error(failure, self.name)
            if is_lost_connection(failure):
                self.mark_unhealthy(error)
                if has_work() if has_work else was_connected:
                    raise ReplicaDiedError(f"{self.name} went away during the call") from None
            raise self._explain(error) from None
