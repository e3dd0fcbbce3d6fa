"""The interface of a backend."""

from collections.abc import AsyncGenerator
from typing import Protocol

from mmstitch.prompt import Sampling
from mmstitch.results import FinishReason, PreparedPrompt, TextDelta


class Backend(Protocol):
    def generate(
        self, prepared: PreparedPrompt, sampling: Sampling
    ) -> AsyncGenerator[TextDelta | FinishReason]:
        """Deltas, then why they ended. Closing the stream stops the work.

        The prompt is expanded already, and `sampling.max_tokens` is set and fits the context.
        """
