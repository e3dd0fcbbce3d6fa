"""Builds the tokenizer from its settings, and serves it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from mmstitch.models.model import Model
from mmstitch.runtime.admission import Admission
from mmstitch.runtime.health import Health
from mmstitch.runtime.serving import Service, check_can_serve, serving
from mmstitch.settings import TokenizerSettings
from mmstitch.v1 import tokenizer_pb2 as pb
from mmstitch.v1 import tokenizer_pb2_grpc as rpc
from mmstitch_tokenizer.servicer import TokenizerServicer
from mmstitch_tokenizer.tokenizer import PromptTokenizer
from mmstitch_tokenizer.video_intake import VideoIntake


@asynccontextmanager
async def running(settings: TokenizerSettings) -> AsyncIterator[None]:
    """Load the tokenizer, and serve it for as long as the context is open."""
    check_can_serve(settings.server)
    model = Model.open(settings.checkpoint)
    tokenizer = PromptTokenizer(model, settings.limits, settings.text)
    servicer = TokenizerServicer(
        tokenizer, settings.limits, settings.text, VideoIntake(model, settings)
    )
    service = Service(
        descriptor=pb.DESCRIPTOR.services_by_name["TokenizerService"],
        register=partial(rpc.add_TokenizerServiceServicer_to_server, servicer),
        admission=Admission("tokenizer", settings.server),
        health=Health(),
        # Tokenizing takes some 200 bytes of memory for each byte of text.
        max_prompt_bytes=settings.prompt.prompt_bytes(tokenizer.info.context_length),
    )
    async with serving(service, settings.server, settings.limits, settings.server.port):
        yield
