"""What a backend is asked to do, whichever frontend the request came through."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from mmstitch.types.prompt import Prompt, Sampling
from mmstitch.types.results import PreparedPrompt, TokenizedPrompt
from mmstitch_gateway.stored_embedding import StoredEmbedding


@dataclass(frozen=True, kw_only=True)
class GenerationOptions:
    """How a client wants its answer generated. A frontend builds it."""

    sampling: Sampling
    stream: bool
    # A LoRA adapter, or a name of the model. None means the model.
    model: str | None = None
    # Whether a backend that can should split reasoning and tool calls from the text.
    parse_output: bool = False
    # Whether a server that cannot parse tool calls refuses tools. Otherwise the calls stay text.
    needs_tool_parser: bool = True
    # The client's own fields, for a backend that declares `passthrough_fields`. They are named as
    # in vLLM's chat request if the prompt is a chat, and else as in its completion request. The
    # backend follows these in place of `sampling`. The core never reads them.
    passthrough: Mapping[str, Any] | None = None
    # Which of a server's data-parallel engines is to answer, if a router in front of us chose one.
    data_parallel_rank: int | None = None


class EmbeddingSource(ABC):
    """A request's embeddings, fetched in the form that the backend asks for.

    Either method encodes the images that are not cached, and may be called more than once.
    """

    @abstractmethod
    def embeddings(self) -> AbstractAsyncContextManager[PreparedPrompt]:
        """The values themselves. They count against a memory budget until the context is left."""

    @abstractmethod
    async def references(self, allow_direct: bool) -> tuple[StoredEmbedding, ...] | None:
        """For each file, where vLLM's connector finds its embedding. None if Redis refused one.

        With `allow_direct`, a new entry may be offered by its encoder before it is in Redis.
        """


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """One request to a backend. Its prompt is tokenized already, and fits the context."""

    prompt: Prompt  # as the client sent it
    tokenized: TokenizedPrompt
    media: EmbeddingSource
    namespace: str  # the tenant: nothing that is cached for one may serve another
    options: GenerationOptions
    # For a backend that sees the first token of an answer that is not streamed. Later calls
    # do nothing.
    on_first_token: Callable[[], None]
