"""The interface of a backend."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmstitch.types.prompt import Sampling
from mmstitch.types.results import FinishReason, TextDelta
from mmstitch_gateway.job import Job

Body = dict[str, Any]  # a JSON object


@dataclass(frozen=True)
class ChatOptions:
    """What an OpenAI request asks for, beside its messages."""

    sampling: Sampling
    stream: bool
    fields: Mapping[str, Any]  # all of them, as the client wrote them


class Backend(ABC):
    """A job's prompt is expanded already, and fits the context. Closing a stream stops the work."""

    default_max_generations: int
    # Whether it has tool calls, schemas and the like. If not, the door refuses what asks for them.
    takes_all_fields: bool

    @property
    @abstractmethod
    def context_length(self) -> int: ...

    @abstractmethod
    def generate(
        self, job: Job, sampling: Sampling, adapter: str | None
    ) -> AsyncGenerator[TextDelta | FinishReason]:
        """Deltas, then why they ended."""

    @abstractmethod
    def chat(self, job: Job, options: ChatOptions) -> AsyncGenerator[Body]:
        """The reply's `choices` and `usage` in OpenAI's shape: in one part, unless it is streamed.

        A stream's choices each have a `delta`, and its last part has `usage` and no choice.
        """

    @property
    def other_names(self) -> Sequence[str] | None:
        """The names, beside the model's own, that a request may give. None means any."""
        return None

    async def check(self, timeout: float) -> None:
        """Raises unless it can serve."""
        return

    async def close(self) -> None:
        return
