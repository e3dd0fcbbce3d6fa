"""Whether an event loop has more work than it can keep up with."""

import asyncio
import time
from collections.abc import Callable

from mmstitch.errors import OverloadedError
from mmstitch.runtime.telemetry.metrics import LOOP_LAG, REFUSALS

_PERIOD_SECONDS = 0.05
# A burst, or one long stall, is no saturation: the lag must stay, for this long and this often.
_SUSTAINED_SECONDS = 1.0
_SUSTAINED_SAMPLES = 3
_FEW_REQUESTS = 16  # so few do not cause a lag by their number, and refusing more would not help


class Saturation:
    """A watch on the event loop's lag: how long work that is ready waits for its turn."""

    def __init__(self, max_lag_seconds: float) -> None:
        self._max_lag_seconds = max_lag_seconds
        self._lag_seconds = 0.0
        self._refusals = REFUSALS.labels("max-loop-lag-seconds")
        self._is_lagging = False
        self._open_at_onset = 0  # the open requests when the lag began

    def is_saturated(self, open_requests: int) -> bool:
        """It stops being so as soon as half of the requests that caused the lag have ended."""
        return self._is_lagging and open_requests > max(_FEW_REQUESTS, self._open_at_onset // 2)

    async def watch(self, open_requests: Callable[[], int]) -> None:
        """Measure until cancelled."""
        late_samples = 0
        last_on_time = time.monotonic()
        while True:
            due = time.monotonic() + _PERIOD_SECONDS
            await asyncio.sleep(_PERIOD_SECONDS)
            now = time.monotonic()
            self._lag_seconds = max(0, now - due)
            LOOP_LAG.set(self._lag_seconds)
            if self._lag_seconds > self._max_lag_seconds:
                late_samples += 1
            else:
                late_samples = 0
                last_on_time = now
            if late_samples == 1:
                self._open_at_onset = open_requests()
            self._is_lagging = (
                late_samples >= _SUSTAINED_SAMPLES and now - last_on_time >= _SUSTAINED_SECONDS
            )

    def refusal(self) -> OverloadedError:
        self._refusals.inc()
        return OverloadedError(
            f"busy: the gateway's work waits {self._lag_seconds:.2f} seconds for its turn "
            "(--max-loop-lag-seconds)"
        )
