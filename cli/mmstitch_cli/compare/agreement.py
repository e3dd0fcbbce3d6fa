"""Decides whether two greedy answers to one prompt are the same, apart from rounding.

Two correct servers round differently, and may part where two tokens are almost equally likely.
So may a wrong tower. What tells them apart is the drift: how far the log-probabilities have moved
on the way there.
"""

import math
from dataclasses import dataclass
from enum import Enum
from statistics import fmean

from mmstitch_cli.compare.answers import Answer, Step

# The largest drift that counts as rounding. docs/compare.md has the measurements behind them.
_TOLERANCE = 0.08
_BFLOAT16_TOLERANCE = 0.15
# A near-tie's two tokens may each have moved, and by more than the mean.
_TIE_IN_TOLERANCES = 2.5


class Verdict(Enum):
    """How two answers compare."""

    SAME = "same"
    NEAR_TIE = "near-tie"  # they part, where rounding could pick either token
    OTHER_TOKENS = "other tokens"
    OTHER_LOGPROBS = "other log-probabilities"  # whether or not a token has changed yet
    OTHER_TEXT = "other text"  # of the same tokens


@dataclass(frozen=True)
class Agreement:
    """A verdict, and what it rests on."""

    verdict: Verdict
    position: int = 0  # the token at which they part, or at which the drift shows first
    drift: float | None = None  # None if a server gave no log-probabilities


def default_tolerance(*answers: Answer) -> float:
    """No server tells its dtype, but its log-probabilities show it.

    bfloat16 logits lie on a coarse grid, and so do the gaps between one step's tokens.
    """
    for answer in answers:
        gaps = [step.logprob - other for step in answer.steps for other in step.likeliest.values()]
        if any(gaps) and all(abs(math.remainder(gap, 1 / 256)) < 1e-5 for gap in gaps):
            return _BFLOAT16_TOLERANCE
    return _TOLERANCE


def compare_answers(ours: Answer, theirs: Answer, tolerance: float) -> Agreement:
    """`tolerance` is the largest drift that counts as rounding."""
    if not (ours.steps and theirs.steps):
        return _compare_texts(ours.text, theirs, tolerance)

    pairs = list(zip(ours.steps, theirs.steps, strict=False))
    parting = next((i for i, (a, b) in enumerate(pairs) if not a.is_same_token(b)), None)
    # After the parting, the two servers continue different texts.
    drifts = [_step_drift(a, b) for a, b in pairs[: None if parting is None else parting + 1]]
    # One token's rounding does not average out, so a short answer's mean is discounted.
    drift = sum(drifts) / (len(drifts) + 1)

    if parting is not None and not _is_near_tie(*pairs[parting], tolerance):
        return Agreement(Verdict.OTHER_TOKENS, parting, drift)
    if drift > tolerance:
        first = next(i for i, step_drift in enumerate(drifts) if step_drift > tolerance)
        return Agreement(Verdict.OTHER_LOGPROBS, first, drift)
    if parting is not None:
        return Agreement(Verdict.NEAR_TIE, parting, drift)
    if len(ours.steps) != len(theirs.steps):
        return Agreement(Verdict.OTHER_TOKENS, len(pairs), drift)
    if ours.text != theirs.text:
        return Agreement(Verdict.OTHER_TEXT, drift=drift)
    return Agreement(Verdict.SAME, drift=drift)


def _step_drift(ours: Step, theirs: Step) -> float:
    """The mean change in log-probability, over the likeliest tokens that both list."""
    shared = ours.likeliest.keys() & theirs.likeliest.keys()
    changes = [abs(ours.likeliest[token] - theirs.likeliest[token]) for token in shared]
    return fmean(changes) if changes else abs(ours.logprob - theirs.logprob)


def _is_near_tie(ours: Step, theirs: Step, tolerance: float) -> bool:
    """Each server must find the other's choice almost as likely as its own."""
    margin = _TIE_IN_TOLERANCES * tolerance
    return _lead(ours, theirs.token) <= margin and _lead(theirs, ours.token) <= margin


def _lead(step: Step, rival: str) -> float:
    """How much likelier the chosen token is than `rival`. Infinite if that is not listed."""
    return step.logprob - step.likeliest.get(rival, float("-inf"))


def _compare_texts(ours: str, theirs: Answer, tolerance: float) -> Agreement:
    """Only vLLM's log-probabilities can show a near-tie here, and nothing shows the drift."""
    if ours == theirs.text:
        return Agreement(Verdict.SAME)
    rest = ours.lstrip()
    for position, step in enumerate(theirs.steps):
        token = step.token.lstrip() if position == 0 else step.token
        if rest.startswith(token):
            rest = rest.removeprefix(token)
            continue
        rivals = [rival for rival in step.likeliest if rival and rival != step.token]
        for rival in rivals:
            is_ours = rest.startswith(rival.lstrip() if position == 0 else rival)
            if is_ours and _lead(step, rival) <= _TIE_IN_TOLERANCES * tolerance:
                return Agreement(Verdict.NEAR_TIE, position)
        return Agreement(Verdict.OTHER_TOKENS, position)
    return Agreement(Verdict.OTHER_TOKENS, len(theirs.steps))
