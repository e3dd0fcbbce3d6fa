"""The client of a gateway's gRPC port."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from typing import Any, Self

from mmstitch.client.inputs import ImageLike, PromptLike, as_images, as_prompt
from mmstitch.model import ModelInfo
from mmstitch.prompt import Sampling
from mmstitch.results import Answer, PreparedPrompt, Summary, TextDelta, TokenizedPrompt
from mmstitch.settings import DEFAULT_GATEWAY
from mmstitch.v1 import gateway_pb2, gateway_pb2_grpc
from mmstitch.wire.calls import calling, open_channel
from mmstitch.wire.embeddings import Receiver
from mmstitch.wire.models import info_from_proto
from mmstitch.wire.prompts import image_to_proto, prompt_to_proto, sampling_to_proto
from mmstitch.wire.results import generated_from_proto, report_from_proto, tokenized_from_proto


class AsyncClient:
    """Create it inside the event loop that uses it. Failures are `mmstitch.errors` classes.

    `timeout` bounds each call, in seconds, and passes down to the services behind the gateway.
    """

    def __init__(self, gateway: str = DEFAULT_GATEWAY, *, timeout: float | None = None) -> None:
        self._peer = f"the gateway at {gateway}"
        self._timeout = timeout
        self._channel = open_channel(gateway)
        self._stub = gateway_pb2_grpc.GatewayServiceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._channel.close()

    async def info(self) -> ModelInfo:
        with calling(self._peer):
            request = gateway_pb2.GatewayServiceGetInfoRequest()
            response = await self._stub.GetInfo(request, timeout=self._timeout)
        return info_from_proto(response.model)

    async def tokenize(
        self, prompt: PromptLike, images: Sequence[ImageLike] = ()
    ) -> TokenizedPrompt:
        """Token IDs and placements. Encodes nothing."""
        request = gateway_pb2.GatewayServiceTokenizeRequest(**await _fields(prompt, images))
        with calling(self._peer):
            response = await self._stub.Tokenize(request, timeout=self._timeout)
        return tokenized_from_proto(response.prompt)

    async def prepare(self, prompt: PromptLike, images: Sequence[ImageLike] = ()) -> PreparedPrompt:
        """Token IDs, placements and embeddings, for an engine of your own."""
        request = gateway_pb2.PrepareRequest(**await _fields(prompt, images))
        receivers: dict[str, Receiver] = {}
        with calling(self._peer):
            async for response in self._stub.Prepare(request, timeout=self._timeout):
                match response.WhichOneof("event"):
                    case "prompt":
                        tokenized = tokenized_from_proto(response.prompt)
                    case "header":
                        receivers[response.header.sha256] = Receiver(response.header)
                    case "chunk":
                        receivers[response.chunk.sha256].add(response.chunk)
                    case "summary":
                        summary = response.summary
        embeddings = {sha256: receiver.finish() for sha256, receiver in receivers.items()}
        return PreparedPrompt(
            tokenized,
            tuple(embeddings[report.sha256] for report in summary.images),
            tuple(map(report_from_proto, summary.images)),
            dict(summary.timings_ms),
        )

    async def stream(
        self, prompt: PromptLike, images: Sequence[ImageLike] = (), sampling: Sampling | None = None
    ) -> AsyncGenerator[TextDelta | Summary]:
        """The answer as it is written, then one Summary. Closing the stream ends the generation."""
        request = gateway_pb2.GenerateRequest(
            **await _fields(prompt, images), sampling=sampling_to_proto(sampling or Sampling())
        )
        call = self._stub.Generate(request, timeout=self._timeout)
        try:
            with calling(self._peer):
                async for response in call:
                    yield generated_from_proto(response)
        finally:
            call.cancel()

    async def generate(
        self, prompt: PromptLike, images: Sequence[ImageLike] = (), sampling: Sampling | None = None
    ) -> Answer:
        """The whole answer."""
        return Answer.join([event async for event in self.stream(prompt, images, sampling)])


async def _fields(prompt: PromptLike, images: Sequence[ImageLike]) -> dict[str, Any]:
    loaded = await asyncio.to_thread(lambda: list(map(image_to_proto, as_images(images))))
    return {"prompt": prompt_to_proto(as_prompt(prompt, len(images))), "images": loaded}
