"""The endpoint of a route that generates one answer. The route adds only its own JSON."""

from abc import ABC, abstractmethod
from contextlib import aclosing
from dataclasses import asdict, dataclass

from mmstitch.errors import MmstitchError
from mmstitch.types.prompt import Prompt
from mmstitch_gateway.backends.events import GenerationStep
from mmstitch_gateway.backends.request import GenerationOptions
from mmstitch_gateway.core.gateway import GenerationEvent, GenerationReport
from mmstitch_gateway.frontends.http.endpoint import Endpoint, ParsedRequest
from mmstitch_gateway.frontends.http.exchange import Exchange
from mmstitch_gateway.frontends.http.media_urls import LoadedMedia
from mmstitch_gateway.json_object import JsonObject


class ReplyFormat(ABC):
    """The builder of one request's reply, in the JSON of its route."""

    @abstractmethod
    def whole(self, step: GenerationStep, report: GenerationReport) -> JsonObject:
        """The body of a reply that is not streamed."""

    @abstractmethod
    def server_sent_events(self, event: GenerationEvent) -> bytes:
        """What to send for one event of a stream, which may be nothing. The report comes last."""

    @abstractmethod
    def error_events(self, error: MmstitchError) -> bytes:
        """The end of a stream that fails after its status has been sent."""


@dataclass(frozen=True, kw_only=True)
class ParsedGeneration(ParsedRequest):
    """A request for one answer."""

    prompt: Prompt
    options: GenerationOptions
    reply: ReplyFormat


class GenerationEndpoint(Endpoint[ParsedGeneration]):
    """An endpoint that has the core generate, and relays its events."""

    async def _answer(
        self, request: ParsedGeneration, media: LoadedMedia, exchange: Exchange
    ) -> None:
        gateway = self._context.gateway
        reply = request.reply
        options = exchange.with_routing_headers(request.options)
        generation = gateway.generate(request.prompt, media.files, options, media.processor_kwargs)
        async with aclosing(generation) as events:
            if options.stream:
                async for event in events:
                    # What can be refused is refused before the first event, with its own status.
                    if not exchange.is_streaming:
                        await exchange.start_stream(reply.error_events)
                    body = reply.server_sent_events(event)
                    if body:
                        await exchange.send_events(body)
                await exchange.end_stream()
                return
            step, report = [event async for event in events]
        assert isinstance(step, GenerationStep)
        assert isinstance(report, GenerationReport)
        await exchange.send_json(reply.whole(step, report))


def mmstitch_field(report: GenerationReport) -> JsonObject:
    """Our one addition to each API's reply."""
    images = [asdict(image) for image in report.images]
    videos = [asdict(video) for video in report.videos]
    return {"mmstitch": {"images": images, "videos": videos, "timings_ms": report.timings_ms}}
