"""Times the first token on both servers, for a sample of the requests."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from statistics import median

from mmstitch.errors import InvalidRequestError
from mmstitch.settings import Limits
from mmstitch_cli.compare.cases import Case, image_part
from mmstitch_cli.compare.pair import ServerPair
from mmstitch_cli.compare.servers import RefusedError, Server
from mmstitch_cli.compare.unseen import unseen_copy
from mmstitch_cli.media_urls import is_data_url, is_http_url, read_url


@dataclass
class Times:
    """Each server's times to the first token, in seconds, for the same requests."""

    gateway: list[float] = field(default_factory=list)
    vllm: list[float] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.gateway)

    def add(self, gateway: float, vllm: float) -> None:
        self.gateway.append(gateway)
        self.vllm.append(vllm)

    @property
    def gateway_ms(self) -> float:
        return 1000 * median(self.gateway)

    @property
    def vllm_ms(self) -> float:
        return 1000 * median(self.vllm)

    @property
    def ratios(self) -> list[float]:
        """vLLM's time over ours, for each sample. Their spread shows a noisy machine."""
        return [vllm / gateway for vllm, gateway in zip(self.vllm, self.gateway, strict=True)]


@dataclass
class Timings:
    """The times for each kind of request."""

    new: Times = field(default_factory=Times)
    repeated: Times = field(default_factory=Times)
    text: Times = field(default_factory=Times)
    untimed: list[str] = field(default_factory=list)  # a request, and why
    repeats_missed: int = 0  # that the gateway encoded again


class Sample:
    """A uniform sample of a stream of requests, by reservoir. The same on every run."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._cases: list[Case] = []
        self._offered = 0
        self._random = random.Random(0)

    def offer(self, case: Case) -> None:
        self._offered += 1
        if len(self._cases) < self._size:
            self._cases.append(case)
        elif (slot := self._random.randrange(self._offered)) < self._size:
            self._cases[slot] = case

    def __iter__(self) -> Iterator[Case]:
        """`size` requests: if fewer were offered, they take turns."""
        return islice(cycle(self._cases), self._size)


class FirstTokenTimer:
    """Keeps a sample of the requests that both servers answered, and then times it.

    A request asks for one token, and is timed whole: a stream's first chunk may have none.
    """

    def __init__(self, servers: ServerPair, samples: int, timings: Timings) -> None:
        self._servers = servers
        self._timings = timings
        self._with_images = Sample(samples)
        self._texts = Sample(samples)

    def offer(self, case: Case) -> None:
        """A video, or an image known only by its name, cannot be copied, and so is not timed."""
        media = case.media
        if not media:
            self._texts.offer(case)
        elif all(not m.is_video and (is_data_url(m.url) or is_http_url(m.url)) for m in media):
            self._with_images.offer(case)

    def run(self, on_request: Callable[[], object]) -> None:
        servers = [self._servers.gateway, self._servers.vllm]
        for case in (*self._texts, *self._with_images):
            servers.reverse()  # neither always goes first
            try:
                if case.media:
                    self._time_images(case, servers)
                else:
                    self._record(self._timings.text, {s: self._time(s, case)[0] for s in servers})
            except (RefusedError, InvalidRequestError) as error:
                self._timings.untimed.append(f"{case.name}: {error}")
            on_request()

    def _time_images(self, case: Case, servers: list[Server]) -> None:
        """Each server gets copies of its own, twice. So it can warm no cache but its own."""
        urls = {part.url for part in case.media}
        files = {url: read_url(url, Limits().max_image_bytes) for url in urls}
        copies = {server: _with_unseen_copies(case, files) for server in servers}

        new, repeated = {}, {}
        for server in servers:
            new[server], cache_results = self._time(server, copies[server])
            if cache_results and "miss" not in cache_results:
                raise InvalidRequestError("the gateway had its new images in the cache")
        for server in servers:
            repeated[server], cache_results = self._time(server, copies[server])
            if "miss" in cache_results:
                self._timings.repeats_missed += 1
        self._record(self._timings.new, new)
        self._record(self._timings.repeated, repeated)

    def _time(self, server: Server, case: Case) -> tuple[float, list[str]]:
        answer, seconds = server.chat(self._servers.greedy(server, case, max_tokens=1))
        return seconds, answer.cache_results

    def _record(self, times: Times, seconds: dict[Server, float]) -> None:
        times.add(gateway=seconds[self._servers.gateway], vllm=seconds[self._servers.vllm])


def _with_unseen_copies(case: Case, files: dict[str, bytes]) -> Case:
    """The parts lose their uuids, by which vLLM would find the originals."""
    copies = {url: unseen_copy(file) for url, file in files.items()}
    return case.with_media(lambda part: [image_part(copies[part.url])])
