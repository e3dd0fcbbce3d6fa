"""A chat completion, reduced to what is compared."""

from collections import Counter
from dataclasses import dataclass

from mmstitch_cli.compare.cases import JsonObject

_RULED_OUT = -9999  # vLLM's stand-in for minus infinity


@dataclass(frozen=True, kw_only=True)
class Step:
    """One generated token."""

    token: str
    token_id: int | None
    logprob: float
    likeliest: dict[str, float]  # the log-probabilities of the top tokens, by their text

    def is_same_token(self, other: "Step") -> bool:
        if self.token_id is None or other.token_id is None:
            return self.token == other.token
        return self.token_id == other.token_id


@dataclass(frozen=True, kw_only=True)
class Answer:
    """One server's reply to one request."""

    prompt_ids: list[int] | None
    steps: list[Step]  # empty if the server gave no log-probabilities
    text: str  # the reasoning, the content and the tool calls, as a client reads them
    # Where a gateway found each image: "miss", "redis" and so on. Empty for vLLM.
    cache_results: list[str]


def parse_answer(reply: JsonObject) -> Answer:
    """Raises LookupError, TypeError or AttributeError if it is no chat completion."""
    choice = reply["choices"][0]
    entries = (choice.get("logprobs") or {}).get("content") or []
    token_ids = choice.get("token_ids") or []
    if len(token_ids) != len(entries):
        token_ids = [None] * len(entries)
    images = (reply.get("mmstitch") or {}).get("images") or []
    return Answer(
        prompt_ids=reply.get("prompt_token_ids"),
        steps=list(map(_step, entries, token_ids)),
        text=_text(choice["message"]),
        cache_results=[image["cache"] for image in images],
    )


def _step(entry: JsonObject, token_id: int | None) -> Step:
    top = entry.get("top_logprobs") or []
    # Parts of a character all read as U+FFFD, and so cannot be told apart.
    spellings = Counter(candidate["token"] for candidate in top)
    return Step(
        token=entry["token"],
        token_id=token_id,
        logprob=float(entry["logprob"]),
        likeliest={
            candidate["token"]: float(candidate["logprob"])
            for candidate in top
            if spellings[candidate["token"]] == 1 and candidate["logprob"] > _RULED_OUT
        },
    )


def _text(message: JsonObject) -> str:
    """A call's ID is random, and is left out."""
    text = ""
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        text += f"(reasoning: {reasoning})"
    text += message.get("content") or ""
    for call in message.get("tool_calls") or []:
        function = call["function"]
        text += f"(tool call: {function.get('name')} {function.get('arguments')})"
    return text
