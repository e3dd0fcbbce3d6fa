"""The local backend: generates with transformers, on one thread."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from transformers import StoppingCriteriaList

from mmstitch.errors import UnknownModelError
from mmstitch.models.added_tokens import named_tokens
from mmstitch.models.model import Model
from mmstitch.models.tokenizer_file import load_tokenizer
from mmstitch.runtime.hardware import choose_device, choose_dtype
from mmstitch.runtime.priority import FairThreads
from mmstitch.types.prompt import Sampling
from mmstitch.types.results import FinishReason, PreparedPrompt, TextDelta
from mmstitch_gateway.backends.base import Backend, BackendCapabilities
from mmstitch_gateway.backends.events import GenerationStep, SamplingInEffect
from mmstitch_gateway.backends.local import adapters
from mmstitch_gateway.backends.local.detokenizer import Detokenizer
from mmstitch_gateway.backends.local.placing import placed
from mmstitch_gateway.backends.local.steps import Ending, streamed_steps, whole_step
from mmstitch_gateway.backends.local.towerless import load_without_tower
from mmstitch_gateway.backends.request import GenerationRequest

# Below this, dividing by the temperature overflows, and the choice is the greedy one anyway.
_GREEDY_TEMPERATURE = 1e-5


class LocalBackend(Backend):
    """A backend in the gateway's own process. It writes plain text, one answer at a time."""

    capabilities = BackendCapabilities()
    default_max_generations = 64

    def __init__(self, model: Model, dtype: str) -> None:
        self._context_length = model.family.context_length
        device = choose_device(torch, "auto")
        dtype_name = choose_dtype(torch, dtype, device)
        self._model = _load(model, getattr(torch, dtype_name)).to(device)
        self._tokenizer = load_tokenizer(model.checkpoint)
        self._defaults = self._model.generation_config
        eos = self._defaults.eos_token_id
        self._eos_ids = set(eos if isinstance(eos, list) else [eos]) - {None}
        if not model.checkpoint.generation_config:
            # Then config.json may name only the end of a document, and not the end of a turn.
            end_of_turn = named_tokens(model.checkpoint).get("eos_token", "")
            self._eos_ids |= {self._tokenizer.token_to_id(end_of_turn)} - {None}
            self._defaults.eos_token_id = sorted(self._eos_ids) or None
        self._thread = FairThreads(1, "generate", spare=0)

    @property
    def context_length(self) -> int:
        return self._context_length

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[GenerationStep]:
        options = request.options
        if options.model:
            raise UnknownModelError("LoRA adapters need --backend vllm")
        prompt_tokens = len(request.tokenized.token_ids)
        room = self._context_length - prompt_tokens
        max_tokens = min(options.sampling.max_tokens or room, room)
        sampling = replace(options.sampling, max_tokens=max_tokens)
        in_effect = self._in_effect(sampling, max_tokens)

        def as_first(step: GenerationStep) -> GenerationStep:
            return replace(step, prompt_token_ids=request.tokenized.token_ids, sampling=in_effect)

        async with (
            request.media.embeddings() as prepared,
            aclosing(self._deltas(prepared, sampling, request)) as deltas,
        ):
            if options.stream:
                steps = streamed_steps(deltas, prompt_tokens)
                yield as_first(await anext(steps))
                async for step in steps:
                    yield step
            else:
                yield as_first(await whole_step(deltas, prompt_tokens))

    async def _deltas(
        self, prepared: PreparedPrompt, sampling: Sampling, request: GenerationRequest
    ) -> AsyncGenerator[TextDelta | Ending]:
        """Run the model on its thread. Yields the text as it comes, and then why it ended."""
        loop = asyncio.get_running_loop()
        deltas: asyncio.Queue[TextDelta | None] = asyncio.Queue()  # None ends it
        abandoned = threading.Event()

        def emit(delta: TextDelta) -> None:
            loop.call_soon_threadsafe(deltas.put_nowait, delta)

        work = asyncio.create_task(
            self._thread.run(request.namespace, self._run, prepared, sampling, emit, abandoned)
        )
        work.add_done_callback(lambda _: deltas.put_nowait(None))
        try:
            while True:
                delta = await deltas.get()
                if delta is None:
                    break
                request.on_first_token()
                yield delta
            yield work.result()
        finally:
            abandoned.set()
            work.cancel()

    @torch.inference_mode()
    def _run(
        self,
        prepared: PreparedPrompt,
        sampling: Sampling,
        emit: Callable[[TextDelta], None],
        abandoned: threading.Event,
    ) -> Ending:
        detokenizer = Detokenizer(self._tokenizer, sampling.stop, sampling.skip_special_tokens)

        def on_token(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            """A stopping criterion, which transformers calls with (1, length) after each token."""
            token_id = int(ids[0, -1])
            text = "" if token_id in self._eos_ids else detokenizer.add(token_id)
            emit(TextDelta(text, [token_id]))
            should_stop = detokenizer.stopped or abandoned.is_set()
            return torch.tensor([should_stop], device=ids.device)

        if sampling.seed is None:
            torch.seed()  # or one request's seed would decide the answers after it
        else:
            torch.manual_seed(sampling.seed)
        with placed(self._model, prepared) as inputs:
            output = self._model.generate(
                **inputs,
                stopping_criteria=StoppingCriteriaList([on_token]),
                **self._generate_arguments(sampling),
            )
        rest = detokenizer.finish()
        if rest:
            emit(TextDelta(rest, []))
        ended = detokenizer.stopped or int(output[0, -1]) in self._eos_ids
        return Ending(FinishReason.STOP if ended else FinishReason.LENGTH, detokenizer.stop_found)

    def _in_effect(self, sampling: Sampling, max_tokens: int) -> SamplingInEffect:
        arguments = self._generate_arguments(sampling)
        temperature = arguments.get("temperature", self._defaults.temperature or 1.0)
        return SamplingInEffect(
            max_tokens=max_tokens,
            temperature=temperature if arguments["do_sample"] else 0.0,
            top_p=arguments.get("top_p", self._defaults.top_p or 1.0),
        )

    def _generate_arguments(self, sampling: Sampling) -> dict[str, Any]:
        """The arguments of transformers' `generate`. Those left out take the checkpoint's."""
        options = {
            "max_new_tokens": sampling.max_tokens,
            "num_beams": 1,
            "prefill_chunk_size": None,
            # Training turns the KV cache off, and fine-tunes are often saved that way.
            "use_cache": True,
        }
        if sampling.temperature is None:
            do_sample = bool(self._defaults.do_sample) or sampling.top_p is not None
        else:
            do_sample = sampling.temperature >= _GREEDY_TEMPERATURE
        if not do_sample:
            return options | {"do_sample": False}
        given = {"temperature": sampling.temperature, "top_p": sampling.top_p}
        return {
            **options,
            "do_sample": True,
            "top_k": self._defaults.top_k or 0,  # left unset, transformers would keep only 50
            **{name: float(value) for name, value in given.items() if value is not None},
        }


def _load(model: Model, dtype: torch.dtype) -> Any:
    """The language model, by the family's module in `adapters` if it has one."""
    adapter = f"{adapters.__name__}.{model.family_name}"
    if find_spec(adapter):
        return import_module(adapter).load(model, dtype)
    return load_without_tower(model.checkpoint, dtype)
