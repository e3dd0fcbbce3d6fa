"""The sampling fields that chat and completion requests share, and those that we refuse."""

from typing import Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from mmstitch.types.prompt import Sampling
from mmstitch_gateway.frontends.http.schema import CheckedObject, RefusedFields, unsupported

# vLLM's connectors trust these, and the gateway sets them itself.
_TRANSFER_FIELDS = ("ec_transfer_params", "kv_transfer_params")

# No backend gets these.
NEVER_FORWARDED: RefusedFields = {
    **dict.fromkeys(_TRANSFER_FIELDS, ()),
    "prompt_embeds": (),
    "use_beam_search": (False,),
}

# These change the answer, or ask for more than its text. Only vLLM honours them.
NEEDS_VLLM: RefusedFields = {
    "allowed_token_ids": (),
    "bad_words": ([],),
    "frequency_penalty": (0,),
    "ignore_eos": (False,),
    "include_stop_str_in_output": (False,),
    "logit_bias": ({},),
    "logprob_token_ids": ([],),
    "min_p": (0,),
    "min_tokens": (0,),
    "n": (1,),
    "presence_penalty": (0,),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "repetition_penalty": (),  # even 1 would override the checkpoint's
    "response_format": ({"type": "text"},),
    "return_token_ids": (False,),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "thinking_token_budget": (),
    "top_k": (),
    "vllm_xargs": ({},),
    "watermarking": (False,),
    # Older names of `structured_outputs`.
    **dict.fromkeys(["guided_choice", "guided_grammar", "guided_json", "guided_regex"], ()),
}


class StreamOptions(BaseModel):
    """A request's `stream_options`."""

    model_config = ConfigDict(extra="allow")

    include_usage: bool | None = None


class SamplingFields(CheckedObject):
    """The fields of a request that say how to answer, and that the gateway itself reads."""

    model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    skip_special_tokens: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1: as many as the context takes

    @model_validator(mode="after")
    def _refuse_hidden_transfer_params(self) -> Self:
        """vLLM hands `vllm_xargs` to its connectors in one object with the transfer parameters."""
        arguments = self.extra("vllm_xargs")
        for name in _TRANSFER_FIELDS:
            if isinstance(arguments, dict) and name in arguments:
                raise unsupported(f"vllm_xargs.{name}")
        return self

    @property
    def includes_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def sampling(self, max_tokens: int | None, *, skips_special_by_default: bool) -> Sampling:
        stop = self.stop or ()
        skip_special_tokens = self.skip_special_tokens
        if skip_special_tokens is None:
            skip_special_tokens = skips_special_by_default
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            seed=self.seed,
            stop=[stop] if isinstance(stop, str) else stop,
            skip_special_tokens=skip_special_tokens,
        )
