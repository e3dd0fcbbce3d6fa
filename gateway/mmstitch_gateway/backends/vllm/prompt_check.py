"""Warns when a vLLM server's own chat route would make other prompts than we do.

We render every prompt ourselves, so nothing fails when our tokenizer or image options differ from
the server's. The answers just change. So each server renders a few probes for comparison. That
runs in its API process, and reaches neither its engine nor its caches.
"""

import asyncio
import io
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from weakref import WeakKeyDictionary

import pybase64
from PIL import Image

from mmstitch.errors import BackendError, IncompatibleError, InvalidRequestError, MmstitchError
from mmstitch.types.layout import Size
from mmstitch.types.prompt import Chat
from mmstitch.types.results import TokenizedPrompt
from mmstitch_gateway.backends.vllm.connection import RENDER
from mmstitch_gateway.backends.vllm.server import VllmServer
from mmstitch_gateway.json_object import JsonObject
from mmstitch_gateway.metrics import PROMPT_MISMATCHES, PROMPT_PROBES
from mmstitch_gateway.replicas.pool import ReplicaPool

logger = logging.getLogger(__name__)

# Our prompt for a chat whose images have these sizes.
Tokenize = Callable[[Chat, Sequence[Size]], Awaitable[TokenizedPrompt]]

_QUESTION = "What is this?"
# What tokenizers are known to split differently: digits after blank lines, capitals, other scripts.
_LIST = "Steps:\n\n1. Open it.\n\n2. Add  12,345.67\n   3. DON'T stop: café, 你好, 🙂"
# Options shrink a large image or grow a small one. A larger probe would cost vLLM too much memory.
_SIZES = (Size(2048, 1152), Size(48, 32))

_MODE_ADVICE = "give the tokenizers --tokenizer-mode transformers"
_TEMPLATE_ADVICE = "we do not apply its --chat-template or --default-chat-template-kwargs"

_POLL_SECONDS = 0.5
_RENDER_SECONDS = 60
_RETRY_SECONDS = 10  # after a failure that may pass
_REPEAT_SECONDS = 600  # after a mismatch, which a restart of the tokenizers may have mended


@dataclass(frozen=True)
class _Prompts:
    """Our token IDs for one probe, and the server's."""

    ours: TokenizedPrompt
    theirs: list[int]

    @property
    def are_equal(self) -> bool:
        return self.ours.token_ids == self.theirs

    @property
    def have_equal_rows(self) -> bool:
        """Whether the image takes as many positions in both, whatever the text around it."""
        _, first_run = self.ours.runs[0]
        image_token = self.ours.token_ids[first_run.offset]
        return self.ours.token_ids.count(image_token) == self.theirs.count(image_token)

    def __str__(self) -> str:
        return f"{len(self.theirs)} tokens against our {len(self.ours.token_ids)}"


@dataclass(frozen=True)
class _Outcome:
    """A server's last comparison."""

    recoveries: int  # the server's at the time: it may come back with other flags
    mismatches: frozenset[str] = frozenset()  # of PROMPT_PROBES
    repeat_at: float = math.inf


class PromptCheck:
    """Compares each vLLM server's prompts with ours, whenever the server has become healthy."""

    def __init__(
        self, servers: ReplicaPool[VllmServer], tokenize: Tokenize, image_options: Mapping[str, str]
    ) -> None:
        """`image_options` are ours, for the warning."""
        self._servers = servers
        self._tokenize = tokenize
        self._image_options = ",".join(f"{name}={value}" for name, value in image_options.items())
        self._outcomes: WeakKeyDictionary[VllmServer, _Outcome] = WeakKeyDictionary()
        for probe in PROMPT_PROBES:
            PROMPT_MISMATCHES.labels(probe).set_function(partial(self._count_mismatches, probe))

    async def watch(self, can_tokenize: Callable[[], bool]) -> None:
        """Run until cancelled. It waits while no tokenizer is healthy."""
        while True:
            for server in self._servers.healthy:
                if can_tokenize() and self._is_due(server):
                    with self._servers.members.using(server):
                        self._outcomes[server] = await self._check(server)
            await asyncio.sleep(_POLL_SECONDS)

    def _is_due(self, server: VllmServer) -> bool:
        if server not in self._servers.healthy:  # it left during another's check
            return False
        last = self._outcomes.get(server)
        if last is None or last.recoveries != server.recoveries:
            return True
        return time.monotonic() >= last.repeat_at

    def _count_mismatches(self, probe: str) -> int:
        outcomes = map(self._outcomes.get, self._servers.healthy)
        return sum(probe in outcome.mismatches for outcome in outcomes if outcome)

    async def _check(self, server: VllmServer) -> _Outcome:
        recoveries = server.recoveries
        try:
            mismatches = await self._find_mismatches(server)
        except MmstitchError as error:
            logger.debug("the prompts of %s are not compared yet: %s", server.name, error)
            return _Outcome(recoveries, repeat_at=time.monotonic() + _RETRY_SECONDS)
        if not mismatches:
            return _Outcome(recoveries)
        for mismatch in mismatches.values():
            logger.warning("%s makes another prompt than we do of %s", server.name, mismatch)
        return _Outcome(recoveries, frozenset(mismatches), time.monotonic() + _REPEAT_SECONDS)

    async def _find_mismatches(self, server: VllmServer) -> dict[str, str]:
        """For each kind of probe that differs: the probe, the token counts, and what to do."""
        question = await self._render_both(server, _QUESTION)
        if question is None:
            return {}
        mismatches = {}
        if text := await self._text_mismatch(server, question):
            mismatches["text"] = text
        compared = "text"
        for size in _SIZES:
            image = await self._render_both(server, _QUESTION, size)
            if image is None:
                continue
            compared = "text and images"
            if question.are_equal and not image.are_equal and image.have_equal_rows:
                mismatches["image"] = f"the text around an image ({image}): {_TEMPLATE_ADVICE}"
            if not image.have_equal_rows:
                mismatches["image"] = (
                    f"a {size} image ({image}): give all services the --image-options that match "
                    f"its --mm-processor-kwargs; ours are {self._image_options or 'none'}"
                )
                break
        if not mismatches:
            logger.info("%s makes the same prompts as we do, of %s", server.name, compared)
        return mismatches

    async def _text_mismatch(self, server: VllmServer, question: _Prompts) -> str | None:
        if not question.are_equal:
            return (
                f"a plain question ({question}): {_MODE_ADVICE}; failing that, {_TEMPLATE_ADVICE}"
            )
        numbered_list = await self._render_both(server, _LIST)
        if numbered_list and not numbered_list.are_equal:
            return f"a numbered list ({numbered_list}): {_MODE_ADVICE}"
        return None

    async def _render_both(self, server: VllmServer, text: str, *sizes: Size) -> _Prompts | None:
        """None if either side cannot render it, as a server that is started without its tower."""
        try:
            async with asyncio.timeout(_RENDER_SECONDS):
                ours = await self._tokenize(Chat.question(text, len(sizes)), sizes)
                request = await asyncio.to_thread(_request, server.models.base_name, text, sizes)
                rendered = await server.connection.call(RENDER, request)
        except (InvalidRequestError, BackendError, IncompatibleError, TimeoutError) as error:
            probe = f"a {sizes[0]} image" if sizes else "text"
            cause = str(error) or "it took too long"
            logger.info("the prompt of %s for %s is not compared: %s", server.name, probe, cause)
            return None
        return _Prompts(ours, rendered["token_ids"])


def _request(model: str, text: str, sizes: Sequence[Size]) -> JsonObject:
    images = [{"type": "image_url", "image_url": {"url": _grey_image(size)}} for size in sizes]
    return {
        "model": model,
        "messages": [{"role": "user", "content": [*images, {"type": "text", "text": text}]}],
        "max_tokens": 1,
        "mm_payload": "none",  # or the reply would hold the pixels
    }


@cache
def _grey_image(size: Size) -> str:
    """A data URL."""
    file = io.BytesIO()
    Image.new("L", size, 128).save(file, "PNG")
    return "data:image/png;base64," + pybase64.b64encode_as_string(file.getvalue())
