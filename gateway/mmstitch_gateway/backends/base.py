"""The interface of a backend: one request type in, one stream of steps out."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from mmstitch_gateway.backends.events import GenerationStep
from mmstitch_gateway.backends.request import GenerationRequest


@dataclass(frozen=True, kw_only=True)
class BackendCapabilities:
    """What a backend can do beyond writing text. Frontends refuse requests that need more."""

    # It takes `GenerationOptions.passthrough`, and judges the fields that we do not know.
    passthrough_fields: bool = False
    # It obeys `tool_choice`, and parses tool calls out of the answer.
    tool_calls: bool = False
    # A request picks a LoRA adapter by its model name. Otherwise, any name means the one model.
    model_names: bool = False
    # How many of one request's prompts are worth giving it at once.
    batch_size: int = 1


class Backend(ABC):
    """An engine that runs the language model on token IDs and image embeddings."""

    capabilities: ClassVar[BackendCapabilities]
    default_max_generations: ClassVar[int]

    @property
    @abstractmethod
    def context_length(self) -> int:
        """The most tokens that a prompt and its answer may have together."""

    @abstractmethod
    def generate(self, request: GenerationRequest) -> AsyncGenerator[GenerationStep]:
        """The answer, step by step. Closing the generator stops the work.

        Without `stream`, there is one step, which holds all of it. With `stream`, each choice ends
        with a delta that has a `finish_reason`, and the last step has `usage` and no choices.
        """

    @property
    def other_model_names(self) -> Sequence[str]:
        """The aliases and LoRA adapters that a request may name, beside the model itself."""
        return ()

    @property
    def engine_version(self) -> str | None:
        """The version of the server behind it, if there is one and it tells."""
        return None

    async def start(self) -> None:
        """Begin its background work. Raises SetupError if it is clear that it cannot serve."""
        return

    def require_healthy(self) -> None:
        """Raises unless it can serve, as far as it knows now."""
        return

    async def close(self) -> None:
        return
