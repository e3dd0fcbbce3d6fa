"""The real services on real sockets, inside the test's process, where a test can watch them."""

import asyncio
from contextlib import AsyncExitStack, suppress
from types import SimpleNamespace

import httpx

from mmstitch import AsyncClient, Chat
from mmstitch.errors import MmstitchError
from mmstitch.media.intake import inspect
from mmstitch.models.model import Model
from mmstitch.runtime.call import Call, Caller, calling_as
from mmstitch.runtime.stopwatch import Stopwatch
from mmstitch.settings import (
    EncoderSettings,
    GatewaySettings,
    Limits,
    ModelSettings,
    PipelineSettings,
    TextSettings,
    TokenizerSettings,
)
from mmstitch.types.prompt import Image
from mmstitch_encoder import app as encoder_app
from mmstitch_encoder.pipeline import Pipeline
from mmstitch_gateway import app as gateway_app
from mmstitch_gateway.core.request_files import RequestVideo
from mmstitch_tokenizer import app as tokenizer_app
from mmstitch_tokenizer.tokenizer import PromptTokenizer
from tests.support.processes import PATIENCE_SECONDS, free_ports


async def eventually(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while True:
            result = condition()
            if result := (await result if asyncio.iscoroutine(result) else result):
                return result
            await asyncio.sleep(0.01)


def as_caller(namespace="default"):
    """Stands for one admitted request."""
    return calling_as(Call("test", caller=Caller(namespace)))


async def prepare(core, files, processor_kwargs=None, namespace="default"):
    """What a gateway's core makes of a question with no text."""
    videos = sum(isinstance(file, RequestVideo) for file in files)
    chat = Chat.question("", len(files) - videos, videos)
    with as_caller(namespace):
        async with core.prepare(chat, list(files), Stopwatch(), processor_kwargs) as prepared:
            return prepared


def open_model(folder, **image_options):
    options = {name: str(value) for name, value in image_options.items()}
    return Model.open(ModelSettings(model=str(folder), image_options=options))


class Tokenizing:
    """The tokenizer without its server. An image is a file's bytes, or a size."""

    def __init__(self, folder, mode="file", allowed=(), **image_options):
        text = TextSettings(tokenizer_mode=mode, allowed_control_tokens=allowed)
        self.tokenizer = PromptTokenizer(open_model(folder, **image_options), Limits(), text)

    def __call__(self, prompt, images=()):
        images = [Image(i) if isinstance(i, bytes) else Image(size=i) for i in images]
        return self.tokenizer.tokenize(prompt, [inspect(image, Limits()) for image in images])


class Embedder:
    """The encoder without its server or its cache."""

    def __init__(self, folder, dtype="float32", batch_tokens=None, source=None, **image_options):
        self.model = open_model(folder, **image_options)
        settings = PipelineSettings(dtype=dtype, batch_tokens=batch_tokens)
        self.pipeline = Pipeline(self.model, settings, source)

    @property
    def waiting(self):
        """How many images have pieces in the batcher's queue."""
        return self.pipeline.batcher.waiting

    async def __call__(self, data):
        upload = inspect(Image(data), Limits())
        layout = self.model.family.geometry.layout(upload.header.size)
        return (await self.pipeline.embed(upload, layout)).float().numpy()


class Services(AsyncExitStack):
    """Starts services for one test. Each has an `address`, and may be stopped early."""

    async def _start(self, module, settings, port):
        held = await self.enter_async_context(AsyncExitStack())
        await held.enter_async_context(module.running(settings))
        return SimpleNamespace(address=f"127.0.0.1:{port}", port=port, stop=held.aclose)

    async def tokenizer(self, model, **settings):
        settings = TokenizerSettings.load(**{"model": str(model), "port": free_ports()} | settings)
        return await self._start(tokenizer_app, settings, settings.server.port)

    async def encoder(self, model, **settings):
        defaults = {
            "model": str(model),
            "port": free_ports(),
            "dtype": "float32",
            "redis_timeout_seconds": PATIENCE_SECONDS,
        }
        settings = EncoderSettings.load(**defaults | settings)
        return await self._start(encoder_app, settings, settings.server.port)

    async def core(self, model, tokenizer=None, encoders=None, **settings):
        """A gateway's core, with no frontend. Call it within `as_caller`."""
        settings = await self._gateway_settings(model, tokenizer, encoders, settings)
        core = await gateway_app.build_core(settings, self)

        def is_ready():
            with suppress(MmstitchError):
                core.check_peers()
                return core._tokenizers.is_checked and core._encoders.is_checked

        await eventually(is_ready)
        return core

    async def _gateway_settings(self, model, tokenizer, encoders, settings):
        return GatewaySettings.load(
            model=str(model),
            port=free_ports(2),
            tokenizer=tokenizer or (await self.tokenizer(model)).address,
            encoder=encoders or [(await self.encoder(model)).address],
            **{"dtype": "float32"} | settings,
        )

    async def gateway(self, model, tokenizer=None, encoders=None, ready=True, **settings):
        """With a `client` and `http`. Peers are addresses; those not given are started."""
        settings = await self._gateway_settings(model, tokenizer, encoders, settings)
        gateway = await self._start(gateway_app, settings, settings.server.port + 1)
        gateway.client = await self.enter_async_context(AsyncClient(gateway.address))
        gateway.url = f"http://127.0.0.1:{settings.server.port}"
        gateway.http = await self.enter_async_context(
            httpx.AsyncClient(base_url=gateway.url, timeout=PATIENCE_SECONDS, trust_env=False)
        )

        async def is_ready():
            return (await gateway.http.get("/readyz")).is_success

        async def is_unready():
            return not await is_ready()

        gateway.is_ready, gateway.is_unready = is_ready, is_unready
        if ready:
            await eventually(is_ready)
        return gateway
