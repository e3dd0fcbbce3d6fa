"""One encoder replica, as the gateway calls it."""

import asyncio
from collections.abc import Sequence

from mmstitch.layout import Size
from mmstitch.model import ModelIdentity
from mmstitch.prompt import Image
from mmstitch.results import Dtype, Embedding, ImageReport
from mmstitch.v1 import encoder_pb2 as pb
from mmstitch.v1 import encoder_pb2_grpc as rpc
from mmstitch.wire.calls import calling, open_channel, time_left
from mmstitch.wire.embeddings import Receiver, dtype_from_proto
from mmstitch.wire.models import identity_from_proto, identity_to_proto
from mmstitch.wire.prompts import image_to_proto, size_from_proto
from mmstitch.wire.results import report_from_proto


class EncoderPeer:
    def __init__(self, address: str, identity: ModelIdentity) -> None:
        self.address = address
        self._name = f"the encoder at {address}"
        self._identity = identity
        self._expected = identity_to_proto(identity)
        self._channel = open_channel(address)
        self._stub = rpc.EncoderServiceStub(self._channel)

    async def close(self, grace: float | None = None) -> None:
        await self._channel.close(grace)

    async def check(self, timeout: float) -> Dtype:
        """Raises unless it answers, and runs our model."""
        with calling(self._name):
            response = await self._stub.GetInfo(pb.EncoderServiceGetInfoRequest(), timeout=timeout)
        identity_from_proto(response.model.identity).require(self._identity, "encoder")
        return dtype_from_proto(response.dtype)

    async def lookup(self, namespace: str, hashes: Sequence[str]) -> dict[str, Size]:
        request = pb.LookupRequest(
            sha256=hashes, namespace=namespace, expected_model=self._expected
        )
        with calling(self._name):
            response = await self._stub.Lookup(request, timeout=time_left())
        return {sha256: size_from_proto(size) for sha256, size in response.sizes.items()}

    async def encode(self, namespace: str, image: Image) -> tuple[Embedding, ImageReport]:
        request = pb.EncodeRequest(
            image=image_to_proto(image), namespace=namespace, expected_model=self._expected
        )
        with calling(self._name):
            async for response in self._stub.Encode(request, timeout=time_left()):
                match response.WhichOneof("event"):
                    case "report":
                        report = report_from_proto(response.report)
                    case "header":
                        receiver = Receiver(response.header)
                    case "chunk":
                        receiver.add(response.chunk)
        return await asyncio.to_thread(receiver.finish), report
