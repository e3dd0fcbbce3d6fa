"""Shows where two prompts or two answers start to differ, and picks the likely cause."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from mmstitch_cli.compare import causes
from mmstitch_cli.compare.agreement import Agreement, Verdict
from mmstitch_cli.compare.answers import Answer
from mmstitch_cli.compare.cases import Case
from mmstitch_cli.compare.causes import Cause
from mmstitch_cli.compare.pair import ServerPair
from mmstitch_cli.compare.servers import RefusedError, Server

_TOKENS_BEFORE = 4
_TOKENS_AFTER = 8
_CHARACTERS_AROUND = 40
_CONTROL_TOKEN = re.compile(r"<\S+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One request on which the servers disagree."""

    request: str
    cause: Cause
    where: str
    gateway: str  # what each has there
    vllm: str


def refusal_difference(case: Case, refusal: RefusedError, theirs: Answer) -> Difference:
    return Difference(
        request=case.name,
        cause=causes.REFUSED,
        where="only vLLM answers",
        gateway=str(refusal),
        vllm=repr(theirs.text[:_CHARACTERS_AROUND]),
    )


def prompt_difference(
    case: Case, ours: list[int], theirs: list[int], servers: ServerPair
) -> Difference:
    start = _parting(ours, theirs)
    return Difference(
        request=case.name,
        cause=_prompt_cause(case, ours, theirs, start, servers),
        where=f"the prompts part at token {start}; ours has {len(ours)}, vLLM's {len(theirs)}",
        gateway=_prompt_excerpt(ours, start, servers.gateway),
        vllm=_prompt_excerpt(theirs, start, servers.vllm),
    )


def _parting(ours: Sequence[object], theirs: Sequence[object]) -> int:
    """The index of the first difference."""
    shorter = min(len(ours), len(theirs))
    return next((i for i in range(shorter) if ours[i] != theirs[i]), shorter)


def _prompt_cause(
    case: Case, ours: list[int], theirs: list[int], start: int, servers: ServerPair
) -> Cause:
    our_text = servers.gateway.detokenize(ours)
    their_text = servers.vllm.detokenize(theirs)
    if our_text is not None and our_text == their_text:
        # Our token there is the spelling's first piece, perhaps joined to the space before it.
        for token_id in theirs[start : start + 2]:
            spelling = servers.vllm.detokenize([token_id]) or ""
            if _CONTROL_TOKEN.fullmatch(spelling) and spelling in case.text:
                return causes.CONTROL_TOKENS
        return causes.TOKENIZER

    media = case.media
    if media and _placeholder_runs(ours) != _placeholder_runs(theirs):
        return causes.VIDEO_OPTIONS if any(m.is_video for m in media) else causes.IMAGE_OPTIONS
    return causes.CHAT_TEMPLATE


def _placeholder_runs(ids: list[int]) -> tuple[int, int]:
    """How often the image placeholder follows itself, and how often it occurs.

    No server tells which token that is, but it is the one that follows itself most.
    """
    doubled = Counter(first for first, second in pairwise(ids) if first == second)
    if not doubled:
        return 0, 0
    ((placeholder, count),) = doubled.most_common(1)
    return count, ids.count(placeholder)


def _prompt_excerpt(ids: list[int], start: int, server: Server) -> str:
    shown = ids[max(0, start - _TOKENS_BEFORE) : start + _TOKENS_AFTER]
    text = server.detokenize(shown)
    from_there = f"IDs from there: {' '.join(map(str, ids[start : start + 4])) or 'none'}"
    return from_there if text is None else f"{text!r} ({from_there})"


def answer_difference(
    case: Case, ours: Answer, theirs: Answer, agreement: Agreement, cause: Cause
) -> Difference:
    position = agreement.position
    where = f"the prompts are equal, and the answers part at token {position}"
    if agreement.verdict is Verdict.OTHER_LOGPROBS:
        where = (
            f"the prompts are equal, but log-probabilities drift by {agreement.drift:.2f}, "
            f"from token {position}"
        )
    elif agreement.verdict is Verdict.OTHER_TEXT:
        where = "the tokens are equal, but the replies are not"

    if ours.steps and theirs.steps and agreement.verdict is not Verdict.OTHER_TEXT:
        excerpts = [_step_excerpt(answer, position) for answer in (ours, theirs)]
    else:
        start = _parting(ours.text, theirs.text)
        window = slice(max(0, start - _CHARACTERS_AROUND), start + _CHARACTERS_AROUND)
        excerpts = [repr(answer.text[window]) for answer in (ours, theirs)]
    return Difference(
        request=case.name, cause=cause, where=where, gateway=excerpts[0], vllm=excerpts[1]
    )


def _step_excerpt(answer: Answer, position: int) -> str:
    shown = answer.steps[max(0, position - _TOKENS_BEFORE) : position + _TOKENS_AFTER]
    text = "".join(step.token for step in shown)
    if position >= len(answer.steps):
        return f"{text!r} (it ends there)"
    likeliest = sorted(answer.steps[position].likeliest.items(), key=lambda item: -item[1])
    candidates = ", ".join(f"{token!r} {logprob:.2f}" for token, logprob in likeliest[:2])
    return f"{text!r} (likeliest there: {candidates})"
