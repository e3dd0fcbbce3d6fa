"""AsyncClient for code without an event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Generator, Sequence
from concurrent.futures import CancelledError
from typing import Self, TypeVar

from mmstitch.client.asynchronous import AsyncClient
from mmstitch.client.inputs import ImageLike, PromptLike, VideoLike
from mmstitch.errors import MmstitchError, UnavailableError
from mmstitch.runtime.tls import Tls
from mmstitch.settings import DEFAULT_GATEWAY
from mmstitch.types.cache_reports import CacheStatus, Eviction, ReplicaStats
from mmstitch.types.model_info import GatewayInfo
from mmstitch.types.prompt import Sampling
from mmstitch.types.results import (
    Answer,
    ImageReport,
    PreparedPrompt,
    Summary,
    TextDelta,
    TokenizedPrompt,
)

_T = TypeVar("_T")


class Client:
    """The blocking client of an mmstitch gateway, with the arguments and methods of AsyncClient.

    It runs an event loop on a thread of its own, so threads may share it and notebooks may use it.
    """

    def __init__(
        self,
        gateway: str = DEFAULT_GATEWAY,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        namespace: str | None = None,
        tls: Tls | None = None,
    ) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="mmstitch", daemon=True)
        self._thread.start()
        self._lock = threading.Lock()
        self._closed = False

        async def connect() -> AsyncClient:
            return AsyncClient(
                gateway, timeout=timeout, api_key=api_key, namespace=namespace, tls=tls
            )

        try:
            self._client = self._wait(connect)
        except BaseException:
            self._stop_loop()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        async def cancel_and_close() -> None:
            calls = asyncio.all_tasks() - {asyncio.current_task()}
            for call in calls:
                call.cancel()
            await asyncio.gather(self._client.close(), *calls, return_exceptions=True)
            await self._loop.shutdown_asyncgens()

        with self._lock:
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(cancel_and_close(), self._loop).result()
        self._stop_loop()

    @property
    def uploaded_bytes(self) -> int:
        return self._client.uploaded_bytes

    def info(self) -> GatewayInfo:
        return self._wait(lambda: self._client.info())

    def tokenize(
        self,
        prompt: PromptLike,
        images: Sequence[ImageLike] = (),
        *,
        videos: Sequence[VideoLike] = (),
    ) -> TokenizedPrompt:
        return self._wait(lambda: self._client.tokenize(prompt, images, videos=videos))

    def prepare(
        self,
        prompt: PromptLike,
        images: Sequence[ImageLike] = (),
        *,
        videos: Sequence[VideoLike] = (),
    ) -> PreparedPrompt:
        return self._wait(lambda: self._client.prepare(prompt, images, videos=videos))

    def generate(
        self,
        prompt: PromptLike,
        images: Sequence[ImageLike] = (),
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
        videos: Sequence[VideoLike] = (),
    ) -> Answer:
        return self._wait(
            lambda: self._client.generate(prompt, images, sampling, videos=videos, adapter=adapter)
        )

    def stream(
        self,
        prompt: PromptLike,
        images: Sequence[ImageLike] = (),
        sampling: Sampling | None = None,
        *,
        adapter: str | None = None,
        videos: Sequence[VideoLike] = (),
    ) -> Generator[TextDelta | Summary]:
        # If the caller leaves, the loop closes `events` once it is dropped. Waiting for that here
        # could hang: a generator may be collected on the loop's own thread, or after it has gone.
        events = self._client.stream(prompt, images, sampling, videos=videos, adapter=adapter)
        while (event := self._wait(lambda: anext(events, None))) is not None:
            yield event

    def warm(self, image: ImageLike | VideoLike, *, allow_eviction: bool = False) -> ImageReport:
        return self._wait(lambda: self._client.warm(image, allow_eviction=allow_eviction))

    def warm_batch(
        self, images: Sequence[ImageLike], *, allow_eviction: bool = False
    ) -> list[ImageReport | MmstitchError]:
        return self._wait(lambda: self._client.warm_batch(images, allow_eviction=allow_eviction))

    def lookup(
        self, images: Sequence[ImageLike | VideoLike], *, upload_videos: bool = False
    ) -> list[CacheStatus]:
        return self._wait(lambda: self._client.lookup(images, upload_videos=upload_videos))

    def evict(self, images: Sequence[ImageLike | VideoLike]) -> Eviction:
        return self._wait(lambda: self._client.evict(images))

    def cache_stats(self) -> list[ReplicaStats]:
        return self._wait(self._client.cache_stats)

    def _stop_loop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _wait(self, work: Callable[[], Awaitable[_T]]) -> _T:
        """Run `work` on the client's event loop, and block until it ends."""

        async def run() -> _T:
            return await work()

        with self._lock:
            if self._closed:
                raise UnavailableError("the client is closed")
            future = asyncio.run_coroutine_threadsafe(run(), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise UnavailableError("the client was closed during the call") from None
        finally:
            future.cancel()  # after Ctrl-C, the call must not run on
