"""AsyncClient for code without an event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Generator, Sequence
from typing import Self, TypeVar

from mmstitch.client.asynchronous import AsyncClient
from mmstitch.client.inputs import ImageLike, PromptLike
from mmstitch.model import ModelInfo
from mmstitch.prompt import Sampling
from mmstitch.results import Answer, PreparedPrompt, Summary, TextDelta, TokenizedPrompt
from mmstitch.settings import DEFAULT_GATEWAY

_T = TypeVar("_T")


class Client:
    """The methods of AsyncClient, blocking. Threads may share one, and notebooks may use it."""

    def __init__(self, gateway: str = DEFAULT_GATEWAY, *, timeout: float | None = None) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="mmstitch", daemon=True)
        self._thread.start()

        async def connect() -> AsyncClient:
            return AsyncClient(gateway, timeout=timeout)

        self._client = self._wait(connect())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self._wait(self._client.close())
        self._wait(self._loop.shutdown_asyncgens())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def info(self) -> ModelInfo:
        return self._wait(self._client.info())

    def tokenize(self, prompt: PromptLike, images: Sequence[ImageLike] = ()) -> TokenizedPrompt:
        return self._wait(self._client.tokenize(prompt, images))

    def prepare(self, prompt: PromptLike, images: Sequence[ImageLike] = ()) -> PreparedPrompt:
        return self._wait(self._client.prepare(prompt, images))

    def generate(
        self, prompt: PromptLike, images: Sequence[ImageLike] = (), sampling: Sampling | None = None
    ) -> Answer:
        return self._wait(self._client.generate(prompt, images, sampling))

    def stream(
        self, prompt: PromptLike, images: Sequence[ImageLike] = (), sampling: Sampling | None = None
    ) -> Generator[TextDelta | Summary]:
        events = self._client.stream(prompt, images, sampling)
        while (event := self._wait(anext(events, None))) is not None:
            try:
                yield event
            except GeneratorExit:
                if not self._loop.is_closed():
                    self._wait(events.aclose())
                raise

    def _wait(self, work: Awaitable[_T]) -> _T:
        async def run() -> _T:
            return await work

        future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, the call must not run on
