"""The gateway's client of a tokenizer."""

from collections.abc import Sequence

import grpc

from mmstitch.errors import InvalidRequestError
from mmstitch.media.intake import InspectedImage
from mmstitch.models.variants import ImageOptions
from mmstitch.models.video_variants import VideoOptions
from mmstitch.runtime.rpc.channels import call_options, translate_rpc_errors
from mmstitch.types.model_info import ModelIdentity, ModelInfo
from mmstitch.types.prompt import Image, Prompt, Video
from mmstitch.types.results import DecodedTokens, TokenizedPrompt
from mmstitch.types.video import PlannedVideo
from mmstitch.v1 import tokenizer_pb2 as pb
from mmstitch.v1 import tokenizer_pb2_grpc as rpc
from mmstitch.wire.features import IMAGE_OPTIONS, PLAIN_TEXT, features_for
from mmstitch.wire.models import info_from_proto
from mmstitch.wire.prompts import image_to_proto, prompt_to_proto
from mmstitch.wire.results import tokenized_from_proto
from mmstitch.wire.videos import video_to_proto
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
        self.features = frozenset(response.features)
        self.mark_healthy()

    async def tokenize(
        self,
        prompt: Prompt,
        images: Sequence[InspectedImage],
        options: ImageOptions,
        videos: Sequence[PlannedVideo],
        video_options: VideoOptions,
    ) -> TokenizedPrompt:
        """Expand a prompt into token IDs. No file is sent: only hashes, sizes and plans."""
        for feature in features_for(prompt, has_videos=bool(videos)):
            self._require(feature)
        if options:
            self._require(IMAGE_OPTIONS)
        without_files = [Image(sha256=image.sha256, size=image.size) for image in images]
        request = pb.TokenizeRequest(
            prompt=prompt_to_proto(prompt),
            images=map(image_to_proto, without_files),
            expected_model=self._expected_model,
            image_options=options,
            videos=[video_to_proto(Video(sha256=video.sha256), video.plan) for video in videos],
            video_options=video_options if videos else None,
        )
        async with self._calling():
            response = await self._stub.Tokenize(request, **call_options())
        return tokenized_from_proto(response.prompt)

    async def encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        self._require(PLAIN_TEXT)
        try:
            request = pb.EncodeTextRequest(
                text=text,
                add_special_tokens=add_special_tokens,
                expected_model=self._expected_model,
            )
        except UnicodeEncodeError:
            raise InvalidRequestError("the text holds half of a surrogate pair") from None
        async with self._calling():
            response = await self._stub.EncodeText(request, **call_options())
        return list(response.token_ids)

    async def decode_tokens(self, ids: Sequence[int]) -> DecodedTokens:
        self._require(PLAIN_TEXT)
        try:
            request = pb.DecodeTokensRequest(token_ids=ids, expected_model=self._expected_model)
        except ValueError:
            raise InvalidRequestError("a token ID is outside the vocabulary") from None
        async with self._calling():
            response = await self._stub.DecodeTokens(request, **call_options())
        return DecodedTokens(response.text, list(response.tokens))
