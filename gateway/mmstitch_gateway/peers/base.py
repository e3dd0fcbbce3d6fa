"""What the clients of tokenizers and encoders share."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import ClassVar

import grpc

from mmstitch.errors import IncompatibleError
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

    async def close(self) -> None:
        await self._channel.close()

    def _require(self, feature: str) -> None:
        """Raises unless it has declared a feature, so that the pool tries the next replica."""
        if feature in self.features:
            return
        if self.problem:
            raise type(self.problem)(*self.problem.args)
        raise IncompatibleError(describe_lack(self.name, feature))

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
            raise error from None
