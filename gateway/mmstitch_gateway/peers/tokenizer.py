"""One tokenizer replica, as the gateway calls it."""

from collections.abc import Sequence

import grpc

from mmstitch.media.intake import InspectedImage
from mmstitch.runtime.rpc.channels import calling, onward
from mmstitch.types.model_info import ModelIdentity, ModelInfo
from mmstitch.types.prompt import Image, Prompt
from mmstitch.types.results import TokenizedPrompt
from mmstitch.v1 import tokenizer_pb2 as pb
from mmstitch.v1 import tokenizer_pb2_grpc as rpc
from mmstitch.wire.models import identity_to_proto, info_from_proto
from mmstitch.wire.prompts import image_to_proto, prompt_to_proto
from mmstitch.wire.results import tokenized_from_proto


class TokenizerPeer:
    def __init__(self, address: str, channel: grpc.aio.Channel, identity: ModelIdentity) -> None:
        self._name = f"the tokenizer at {address}"
        self._identity = identity
        self._channel = channel
        self._stub = rpc.TokenizerServiceStub(self._channel)

    async def close(self, grace: float | None = None) -> None:
        await self._channel.close(grace)

    async def check(self, timeout: float) -> ModelInfo:
        """Raises unless it answers, and runs our model."""
        with calling(self._name):
            response = await self._stub.GetInfo(
                pb.TokenizerServiceGetInfoRequest(), timeout=timeout
            )
        info = info_from_proto(response.model)
        info.identity.require(self._identity, "tokenizer")
        return info

    async def tokenize(self, prompt: Prompt, images: Sequence[InspectedImage]) -> TokenizedPrompt:
        """Only hashes and sizes travel."""
        request = pb.TokenizeRequest(
            prompt=prompt_to_proto(prompt),
            images=[image_to_proto(Image(None, image.sha256, image.size)) for image in images],
            expected_model=identity_to_proto(self._identity),
        )
        with calling(self._name):
            response = await self._stub.Tokenize(request, **onward())
        return tokenized_from_proto(response.prompt)
