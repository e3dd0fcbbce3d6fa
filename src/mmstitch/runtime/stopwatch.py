"""Stage timings, for replies, metrics and traces."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from mmstitch.runtime.call import current_call
from mmstitch.runtime.telemetry.tracing import span


class Stopwatch:
    def __init__(self) -> None:
        self.timings_ms: dict[str, float] = {}

    def add(self, stage: str, seconds: float) -> None:
        self.timings_ms[stage] = round(self.timings_ms.get(stage, 0) + seconds * 1000, 3)
        if call := current_call.get():
            call.stage_seconds[stage] += seconds

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """The time of a stage inside it counts for that stage alone."""
        start, counted = time.perf_counter(), sum(self.timings_ms.values())
        try:
            with span(name):
                yield
        finally:
            inner_seconds = (sum(self.timings_ms.values()) - counted) / 1000
            self.add(name, max(0, time.perf_counter() - start - inner_seconds))
