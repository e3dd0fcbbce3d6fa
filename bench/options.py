"""What a run of `make bench` works with."""

import secrets
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from tests.support.processes import Process, up


@dataclass(frozen=True)
class Options:
    """The command line's choices, and the run's Redis."""

    model: str
    rounds: int  # of the comparisons with a fast tower
    samples: int  # of those with a slow one, or with a video
    redis_url: str
    vllm_url: str | None
    render_url: str | None
    # New for each run, or a server that outlives a run would know the pictures.
    seed: int = field(default_factory=lambda: 1 + secrets.randbits(48))

    def up(self, *flags: object, model: object = None) -> AbstractContextManager[Process]:
        flags = ("--redis-url", self.redis_url, "--cache-ttl-seconds", 3600, *flags)
        return up(model or self.model, *flags, CUDA_VISIBLE_DEVICES="")
