"""The gateway's client of a tokenizer."""

from collections.abc import Sequence

import grpc

from mmstitch.media.intake import InspectedImage
from mmstitch.runtime.rpc.channels import call_options, translate_rpc_errors
from mmstitch.types.model_info import ModelIdentity, ModelInfo
from mmstitch.types.prompt import Image, Prompt
from mmstitch.types.results import TokenizedPrompt
from mmstitch.v1 import tokenizer_pb2 as pb
from mmstitch.v1 import tokenizer_pb2_grpc as rpc
from mmstitch.wire.models import info_from_proto
from mmstitch.wire.prompts import image_to_proto, prompt_to_proto
from mmstitch.wire.results import tokenized_from_proto
from mmstitch_gateway.peers.base import GrpcPeer


class TokenizerPeer(GrpcPeer):
    """The client of one tokenizer replica."""

    service = "tokenizer"

    def __init__(self, address: str, channel: grpc.aio.Channel, identity: ModelIdentity) -> None:
        super().__init__(address, channel, identity)
        self._stub = rpc.TokenizerServiceStub(channel)
        self.info: ModelInfo | None = None  # as of the last successful check

    async def check(self) -> None:
        """Raises unless it answers, and runs our model."""
        request = pb.TokenizerServiceGetInfoRequest()
        with translate_rpc_errors(self.name):
            response = await self._stub.GetInfo(request)
        info = info_from_proto(response.model)
        info.identity.require(self._identity, self.service)
        self.info = info
        self.mark_healthy()

    async def tokenize(self, prompt: Prompt, images: Sequence[InspectedImage]) -> TokenizedPrompt:
        """Expand a prompt into token IDs. Only the images' hashes and sizes are sent."""
        without_files = [Image(sha256=image.sha256, size=image.size) for image in images]
        request = pb.TokenizeRequest(
            prompt=prompt_to_proto(prompt),
            images=map(image_to_proto, without_files),
            expected_model=self._expected_model,
        )
        async with self._calling():
            response = await self._stub.Tokenize(request, **call_options())
        return tokenized_from_proto(response.prompt)
