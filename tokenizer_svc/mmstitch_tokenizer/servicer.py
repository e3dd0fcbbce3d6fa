"""TokenizerService over gRPC."""

from collections.abc import Sequence

import mmstitch
from mmstitch.media.intake import InspectedImage
from mmstitch.media.quarantine import Quarantine
from mmstitch.runtime.call import this_call
from mmstitch.runtime.inspector import Inspector
from mmstitch.runtime.priority import FairThreads
from mmstitch.runtime.rpc.interceptor import Context
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.settings import Limits, TextSettings
from mmstitch.types.video import PlannedVideo
from mmstitch.v1 import tokenizer_pb2 as pb
from mmstitch.v1 import tokenizer_pb2_grpc as rpc
from mmstitch.wire.features import (
    ADD_SPECIAL_TOKENS,
    IMAGE_OPTIONS,
    PLAIN_TEXT,
    TEXT_SETTINGS,
    TOOL_REFERENCES,
    VIDEO,
)
from mmstitch.wire.models import info_to_proto, require_expected
from mmstitch.wire.prompts import image_from_proto, prompt_from_proto
from mmstitch.wire.results import tokenized_to_proto
from mmstitch.wire.videos import plan_of, video_from_proto
from mmstitch_tokenizer.tokenizer import PromptTokenizer
from mmstitch_tokenizer.video_intake import VideoIntake

# What this service supports beyond release 0.1: names from mmstitch.wire.features.
FEATURES = (IMAGE_OPTIONS, PLAIN_TEXT, ADD_SPECIAL_TOKENS, TOOL_REFERENCES, VIDEO)

_THREADS = 4  # each may take 200 times its prompt's bytes


class TokenizerServicer(rpc.TokenizerServiceServicer):
    """Converts gRPC requests for a PromptTokenizer, and runs it on a thread."""

    def __init__(
        self, tokenizer: PromptTokenizer, limits: Limits, text: TextSettings, videos: VideoIntake
    ) -> None:
        has_text_settings = bool(text.model_dump(exclude_defaults=True))
        self._features = (*FEATURES, TEXT_SETTINGS) if has_text_settings else FEATURES
        self._videos = videos
        self._tokenizer = tokenizer
        self._inspector = Inspector(limits, Quarantine())
        self._threads = FairThreads(_THREADS, "tokenize")

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        require_expected(self._tokenizer.info.identity, request.expected_model, "tokenizer")
        namespace = this_call().caller.namespace
        watch = Stopwatch()
        with watch.stage("inspect"):
            given = [image_from_proto(image) for image in request.images]
            images = await self._inspector.inspect_all(given, namespace)
            videos = await self._videos.plan(
                [video_from_proto(video) for video in request.videos],
                [plan_of(video) for video in request.videos],
                request.video_options,
                namespace,
            )
        return await self._threads.run(namespace, self._tokenize, request, images, videos, watch)

    async def EncodeText(
        self, request: pb.EncodeTextRequest, context: Context
    ) -> pb.EncodeTextResponse:
        require_expected(self._tokenizer.info.identity, request.expected_model, "tokenizer")
        return await self._threads.run(this_call().caller.namespace, self._encode_text, request)

    async def DecodeTokens(
        self, request: pb.DecodeTokensRequest, context: Context
    ) -> pb.DecodeTokensResponse:
        require_expected(self._tokenizer.info.identity, request.expected_model, "tokenizer")
        return await self._threads.run(this_call().caller.namespace, self._decode_tokens, request)

    async def GetInfo(
        self, request: pb.TokenizerServiceGetInfoRequest, context: Context
    ) -> pb.TokenizerServiceGetInfoResponse:
        return pb.TokenizerServiceGetInfoResponse(
            version=mmstitch.__version__,
            model=info_to_proto(self._tokenizer.info),
            features=self._features,
        )

    def _tokenize(
        self,
        request: pb.TokenizeRequest,
        images: Sequence[InspectedImage],
        videos: Sequence[PlannedVideo],
        watch: Stopwatch,
    ) -> pb.TokenizeResponse:
        with watch.stage("tokenize"):
            prompt = self._tokenizer.tokenize(
                prompt_from_proto(request.prompt), images, request.image_options, videos
            )
        return pb.TokenizeResponse(prompt=tokenized_to_proto(prompt), timings_ms=watch.timings_ms)

    def _encode_text(self, request: pb.EncodeTextRequest) -> pb.EncodeTextResponse:
        ids = self._tokenizer.vocabulary.encode_as_is(request.text, request.add_special_tokens)
        return pb.EncodeTextResponse(token_ids=ids)

    def _decode_tokens(self, request: pb.DecodeTokensRequest) -> pb.DecodeTokensResponse:
        vocabulary = self._tokenizer.vocabulary
        ids = list(request.token_ids)
        vocabulary.check_ids(ids)
        return pb.DecodeTokensResponse(text=vocabulary.decode(ids), tokens=vocabulary.tokens(ids))
