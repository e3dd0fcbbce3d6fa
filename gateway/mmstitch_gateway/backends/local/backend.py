"""Generates with transformers, on one thread."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, StoppingCriteriaList

from mmstitch.errors import UnknownModelError
from mmstitch.models.model import Model
from mmstitch.models.tokenizer_file import load_tokenizer, named_tokens
from mmstitch.runtime.hardware import choose_device, choose_dtype
from mmstitch.types.prompt import Sampling
from mmstitch.types.results import FinishReason, PreparedPrompt, TextDelta
from mmstitch_gateway.backends.base import Backend, Body, ChatOptions
from mmstitch_gateway.backends.local import adapters
from mmstitch_gateway.backends.local.choices import as_choices
from mmstitch_gateway.backends.local.detokenizer import Detokenizer
from mmstitch_gateway.backends.local.placing import placed
from mmstitch_gateway.backends.local.pretrained import from_pretrained
from mmstitch_gateway.job import Job

# Below this, dividing by the temperature overflows, and the choice is the greedy one anyway.
_GREEDY_TEMPERATURE = 1e-5


class LocalBackend(Backend):
    default_max_generations = 64
    takes_all_fields = False

    def __init__(self, model: Model, dtype: str) -> None:
        self._context_length = model.family.context_length
        device = choose_device(torch, "auto")
        chosen = choose_dtype(torch, dtype, device)
        self._model = _load(model, getattr(torch, chosen)).to(device)
        self._tokenizer = load_tokenizer(model.checkpoint)
        self._defaults = self._model.generation_config
        eos = self._defaults.eos_token_id
        self._eos = set(eos if isinstance(eos, list) else [eos]) - {None}
        if not model.checkpoint.generation_config:
            # Then config.json may name only the end of a document, and not the end of a turn.
            end_of_turn = named_tokens(model.checkpoint).get("eos_token", "")
            self._eos |= {self._tokenizer.token_to_id(end_of_turn)} - {None}
            self._defaults.eos_token_id = sorted(self._eos) or None
        self._thread = ThreadPoolExecutor(1, "generate")

    @property
    def context_length(self) -> int:
        return self._context_length

    def chat(self, job: Job, options: ChatOptions) -> AsyncGenerator[Body]:
        events = self.generate(job, options.sampling, None)
        return as_choices(events, len(job.prompt.token_ids), options.stream)

    async def generate(
        self, job: Job, sampling: Sampling, adapter: str | None
    ) -> AsyncGenerator[TextDelta | FinishReason]:
        if adapter:
            raise UnknownModelError("LoRA adapters need --backend vllm")
        room = self._context_length - len(job.prompt.token_ids)
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens or room, room))
        async with (
            job.embeddings() as prepared,
            aclosing(self._events(prepared, sampling)) as events,
        ):
            async for event in events:
                yield event

    async def _events(
        self, prepared: PreparedPrompt, sampling: Sampling
    ) -> AsyncGenerator[TextDelta | FinishReason]:
        loop = asyncio.get_running_loop()
        deltas: asyncio.Queue[TextDelta | None] = asyncio.Queue()
        abandoned = threading.Event()

        def emit(delta: TextDelta) -> None:
            loop.call_soon_threadsafe(deltas.put_nowait, delta)

        work = loop.run_in_executor(self._thread, self._run, prepared, sampling, emit, abandoned)
        work.add_done_callback(lambda _: deltas.put_nowait(None))
        try:
            while delta := await deltas.get():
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
    ) -> FinishReason:
        text = Detokenizer(self._tokenizer, sampling.stop, sampling.skip_special_tokens)

        def on_token(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            token = int(ids[0, -1])
            emit(TextDelta("" if token in self._eos else text.add(token), [token]))
            return torch.tensor([text.stopped or abandoned.is_set()], device=ids.device)

        if sampling.seed is None:
            torch.seed()  # or one request's seed would decide the answers after it
        else:
            torch.manual_seed(sampling.seed)
        with placed(self._model, prepared) as inputs:
            output = self._model.generate(
                **inputs,
                stopping_criteria=StoppingCriteriaList([on_token]),
                **self._options(sampling),
            )
        if rest := text.finish():
            emit(TextDelta(rest, []))
        ended = text.stopped or int(output[0, -1]) in self._eos
        return FinishReason.STOP if ended else FinishReason.LENGTH

    def _options(self, sampling: Sampling) -> dict[str, Any]:
        options = {
            "max_new_tokens": sampling.max_tokens,
            "num_beams": 1,
            "prefill_chunk_size": None,
        }
        if sampling.temperature is None:
            sample = bool(self._defaults.do_sample) or sampling.top_p is not None
        else:
            sample = sampling.temperature >= _GREEDY_TEMPERATURE
        if not sample:
            return options | {"do_sample": False}
        given = {"temperature": sampling.temperature, "top_p": sampling.top_p}
        return {
            **options,
            "do_sample": True,
            "top_k": self._defaults.top_k or 0,  # left unset, transformers would keep only 50
            **{name: float(value) for name, value in given.items() if value is not None},
        }


def _load(model: Model, dtype: torch.dtype) -> Any:
    adapter = f"{adapters.__name__}.{model.family_name}"
    if find_spec(adapter):
        return import_module(adapter).load(model, dtype)
    return from_pretrained(AutoModelForImageTextToText, model.checkpoint, dtype=dtype)
