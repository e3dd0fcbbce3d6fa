"""Stage timings, for replies, metrics and traces."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from mmstitch.runtime.call import current_call
from mmstitch.runtime.telemetry.tracing import span_if_traced


class Stopwatch:
    """Times the stages of one piece of work, and adds them to the current request's metrics."""

    def __init__(self) -> None:
        self.timings_ms: dict[str, float] = {}

    def add(self, stage: str, seconds: float) -> None:
        total_ms = self.timings_ms.get(stage, 0) + seconds * 1000
        self.timings_ms[stage] = round(total_ms, 3)
        if call := current_call.get():
            call.stage_seconds[stage] += seconds

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time a block as one stage, and trace it. A nested stage's time is not counted twice."""
        start = time.perf_counter()
        before_ms = sum(self.timings_ms.values())
        try:
            with span_if_traced(name):
                yield
        finally:
            nested_seconds = (sum(self.timings_ms.values()) - before_ms) / 1000
            own_seconds = time.perf_counter() - start - nested_seconds
            self.add(name, max(0, own_seconds))
