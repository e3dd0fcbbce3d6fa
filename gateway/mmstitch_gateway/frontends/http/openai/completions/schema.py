"""The schema of a completion request."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    StrictInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from mmstitch_gateway.frontends.http.openai.sampling import (
    NEEDS_VLLM,
    NEVER_FORWARDED,
    SamplingFields,
)
from mmstitch_gateway.frontends.http.schema import RefusedFields

_MAX_PROMPTS = 1024  # vLLM's own limit

_Ids = Annotated[list[Annotated[StrictInt, Field(ge=0, lt=2**32)]], Field(fail_fast=True)]


class CompletionRequest(SamplingFields):
    """A request to vLLM, which judges the fields that we do not know."""

    refused: ClassVar[RefusedFields] = {**NEVER_FORWARDED, "suffix": ("",)}

    prompts: list[Annotated[str | _Ids, Field(union_mode="left_to_right")]] = Field(
        alias="prompt", fail_fast=True
    )
    add_special_tokens: bool = True
    echo: bool | None = None
    n: int | None = None
    logprobs: int | None = None
    return_token_ids: bool | None = None
    truncation_side: Literal["left", "right"] | None = None

    @field_validator("prompts", mode="wrap")
    @classmethod
    def _one_or_many(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        is_batch = isinstance(value, list) and value and not isinstance(value[0], int)
        prompts = value if is_batch else [value]
        if len(prompts) > _MAX_PROMPTS:
            raise ValueError(f"{len(prompts)} prompts are over the limit of {_MAX_PROMPTS}")
        if not all(prompts):
            raise ValueError("a prompt is empty")
        try:
            return validate(prompts)
        except ValidationError:
            raise ValueError("it must be text, token IDs, or a list of either") from None

    @model_validator(mode="after")
    def _refuse_streamed_prompt_logprobs(self) -> Self:
        if self.stream and self.echo and self.logprobs is not None:
            raise ValueError("echo with logprobs is not supported in a stream")
        return self


class PlainCompletionRequest(CompletionRequest):
    """A request to a backend that writes text, and does no more."""

    refused: ClassVar[RefusedFields] = {**CompletionRequest.refused, **NEEDS_VLLM, "logprobs": ()}
