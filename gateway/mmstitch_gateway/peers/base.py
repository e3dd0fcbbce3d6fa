"""What the clients of tokenizers and encoders share."""

from typing import ClassVar

import grpc

from mmstitch.runtime.rpc.channels import RECONNECT_SECONDS
from mmstitch.types.model_info import ModelIdentity
from mmstitch.wire.models import identity_to_proto
from mmstitch_gateway.replicas.pool import PoolPolicy
from mmstitch_gateway.replicas.replica import Replica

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
        self.address = address
        self._name = f"the {self.service} at {address}"
        self._channel = channel
        self._identity = identity
        self._expected_model = identity_to_proto(identity)

    async def close(self) -> None:
        await self._channel.close()
