"""Records each answer's time to first token, by where its embeddings came from."""

import time

from mmstitch.runtime.call import this_call
from mmstitch.types.results import CacheTier
from mmstitch_gateway.backends.events import GenerationStep
from mmstitch_gateway.core.media import RequestMedia
from mmstitch_gateway.metrics import FIRST_TOKEN_SECONDS, NO_MEDIA, TIERS_SLOWEST_FIRST


class FirstTokenTimer:
    """One answer's time from the arrival of its request to its first token."""

    def __init__(self, media: RequestMedia, *, is_streamed: bool) -> None:
        self._media = media
        self._is_streamed = is_streamed
        self._arrival = this_call().arrival
        self._is_stopped = False

    def stop(self) -> None:
        """Record that the first token has come. Later calls do nothing."""
        if not self._is_stopped:
            self._is_stopped = True
            FIRST_TOKEN_SECONDS.labels(self._tier()).observe(time.monotonic() - self._arrival)

    def add(self, step: GenerationStep) -> None:
        """Stop if this step is the first token. A whole answer of several does not tell when."""
        is_one_token = step.usage is not None and step.usage.completion_tokens == len(step.choices)
        if step.choices and (self._is_streamed or is_one_token):
            self.stop()

    def _tier(self) -> str:
        """A request waits for all of its files, so the slowest source among them stands for it."""
        tiers = {report.tier for report in self._media.image_reports + self._media.video_reports}
        if not tiers:
            return NO_MEDIA
        return next((tier for tier in TIERS_SLOWEST_FIRST if tier in tiers), CacheTier.UNKNOWN)
