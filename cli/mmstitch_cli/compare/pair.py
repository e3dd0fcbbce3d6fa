"""Puts one request to both servers, in a form whose answers can be compared."""

import secrets
from dataclasses import dataclass, replace

from mmstitch_cli.compare.answers import Answer
from mmstitch_cli.compare.cases import Case, JsonObject
from mmstitch_cli.compare.servers import RefusedError, Server

# These draw the answer at random, or change the reply's form.
_DROPPED_FIELDS = frozenset(
    {
        "best_of",
        "frequency_penalty",
        "include_reasoning",
        "logprob_token_ids",
        "logprobs",
        "max_completion_tokens",
        "min_p",
        "min_tokens",
        "n",
        "presence_penalty",
        "prompt_logprobs",
        "repetition_penalty",
        "return_token_ids",
        "return_tokens_as_token_ids",
        "seed",
        "stream",
        "stream_options",
        "top_k",
        "top_logprobs",
        "top_p",
    }
)
# Log-probabilities are reported before penalties, so under a checkpoint's default penalty a
# near-tie would not look like one.
_DETAIL_FIELDS = {
    "logprobs": True,
    "top_logprobs": 5,
    "return_token_ids": True,
    "repetition_penalty": 1.0,
}


@dataclass(frozen=True)
class Replies:
    """What each server made of a request. The gateway is not asked what vLLM has refused."""

    vllm: Answer | RefusedError
    gateway: Answer | RefusedError | None = None


class ServerPair:
    """A gateway, and the stock vLLM server that it is compared with."""

    def __init__(self, gateway: Server, vllm: Server, max_tokens: int) -> None:
        self.gateway = gateway
        self.vllm = vllm
        self._max_tokens = max_tokens
        # The local backend has no log-probabilities, and answers are then compared as text.
        self._gateway_has_details = True

    def ask(self, case: Case) -> Replies:
        """Both greedy answers, each with its prompt's token IDs."""
        max_tokens = self._token_limit(case.body)
        details = _DETAIL_FIELDS
        if not self._gateway_has_details:  # and both sides keep the checkpoint's penalty
            details = {name: v for name, v in details.items() if name != "repetition_penalty"}
        theirs = self._answer(self.vllm, self.greedy(self.vllm, case, max_tokens) | details)
        if isinstance(theirs, RefusedError):
            return Replies(theirs)

        body = self.greedy(self.gateway, case, max_tokens)
        if not self._gateway_has_details:
            return Replies(theirs, self._answer(self.gateway, body))
        ours = self._answer(self.gateway, body | details)
        if isinstance(ours, RefusedError) and ours.field in details:
            self._gateway_has_details = False
            return self.ask(case)
        return Replies(theirs, ours)

    def greedy(self, server: Server, case: Case, max_tokens: int) -> JsonObject:
        """The request for one greedy answer from `server`."""
        body = {name: value for name, value in case.body.items() if name not in _DROPPED_FIELDS}
        model = body.get("model")
        is_adapter = isinstance(model, str) and model in self.vllm.adapters
        return body | {
            "model": model if is_adapter else server.model,
            "temperature": 0,
            "max_tokens": max_tokens,
            # No request finds another's prefix, even if one server is behind both URLs.
            "cache_salt": secrets.token_hex(16),
        }

    def _token_limit(self, body: JsonObject) -> int:
        own = body.get("max_completion_tokens") or body.get("max_tokens")
        if isinstance(own, int) and own > 0:
            return min(own, self._max_tokens)
        return self._max_tokens

    def _answer(self, server: Server, body: JsonObject) -> Answer | RefusedError:
        try:
            answer, _ = server.chat(body)
            if answer.prompt_ids is None:
                return replace(answer, prompt_ids=server.tokenize(body))
        except RefusedError as refusal:
            return refusal
        return answer
