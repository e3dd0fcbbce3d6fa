"""Compares prompts and answers request by request, and keeps the counts."""

from collections import Counter
from dataclasses import dataclass, field

from mmstitch_cli.compare import causes
from mmstitch_cli.compare.agreement import Agreement, Verdict, compare_answers, default_tolerance
from mmstitch_cli.compare.answers import Answer
from mmstitch_cli.compare.cases import Case
from mmstitch_cli.compare.causes import Cause
from mmstitch_cli.compare.differences import (
    Difference,
    answer_difference,
    prompt_difference,
    refusal_difference,
)
from mmstitch_cli.compare.pair import ServerPair
from mmstitch_cli.compare.servers import RefusedError

MAX_EXAMPLES = 20  # of each cause, of skipped requests and of bad lines; the rest are counted
_AGREEING = (Verdict.SAME, Verdict.NEAR_TIE)


@dataclass
class Tally:
    """What the comparison has found so far. Its size does not grow with the requests."""

    requests: int = 0  # that vLLM answered
    with_media: int = 0
    same_prompt_ids: int = 0
    same_answers: int = 0  # near-ties included
    near_ties: int = 0
    without_logprobs: int = 0
    largest_drift: float | None = None
    tolerance: float = 0  # the largest that was applied
    causes: Counter[Cause] = field(default_factory=Counter)
    differences: list[Difference] = field(default_factory=list)
    skipped: int = 0
    skipped_examples: list[tuple[str, str]] = field(default_factory=list)  # request, and why
    vllm_takes_no_images: bool = False

    def add_difference(self, difference: Difference) -> None:
        self.causes[difference.cause] += 1
        if self.causes[difference.cause] <= MAX_EXAMPLES:
            self.differences.append(difference)

    def add_skipped(self, case: Case, refusal: RefusedError) -> None:
        self.skipped += 1
        if self.skipped <= MAX_EXAMPLES:
            self.skipped_examples.append((case.name, str(refusal)))
        if "at most 0 image" in str(refusal).lower():
            self.vllm_takes_no_images = True


class ExactnessCheck:
    """Puts requests to both servers, and fills a Tally."""

    def __init__(self, servers: ServerPair, tolerance: float | None, tally: Tally) -> None:
        """Without a `tolerance`, each pair of answers gets the one for its precision."""
        self._servers = servers
        self._tolerance = tolerance
        self._tally = tally
        self._text_answers_differ: bool | None = None  # None until a text has been compared

    def check(self, case: Case) -> bool:
        """Returns whether both servers answered."""
        tally = self._tally
        replies = self._servers.ask(case)
        ours, theirs = replies.gateway, replies.vllm
        if isinstance(theirs, RefusedError):
            tally.add_skipped(case, theirs)
            return False

        assert ours is not None
        if isinstance(ours, RefusedError):
            tally.add_difference(refusal_difference(case, ours, theirs))
        elif ours.prompt_ids != theirs.prompt_ids:
            prompts = (ours.prompt_ids or [], theirs.prompt_ids or [])
            tally.add_difference(prompt_difference(case, *prompts, self._servers))
            if ours.text == theirs.text:
                tally.same_answers += 1
        else:
            self._check_answers(case, ours, theirs)
            tally.same_prompt_ids += 1
        tally.requests += 1
        if case.media:
            tally.with_media += 1
        return isinstance(ours, Answer)

    def _check_answers(self, case: Case, ours: Answer, theirs: Answer) -> None:
        tally = self._tally
        agreement = self._compare(ours, theirs)
        if agreement.drift is None:
            tally.without_logprobs += 1
        else:
            tally.largest_drift = max(tally.largest_drift or 0, agreement.drift)

        if agreement.verdict not in _AGREEING:
            cause = self._answer_cause(case, agreement.verdict)
            tally.add_difference(answer_difference(case, ours, theirs, agreement, cause))
            return
        tally.same_answers += 1
        if agreement.verdict is Verdict.NEAR_TIE:
            tally.near_ties += 1

    def _answer_cause(self, case: Case, verdict: Verdict) -> Cause:
        if verdict is Verdict.OTHER_TEXT:
            return causes.PARSERS
        if not case.media:
            return causes.LANGUAGE_MODEL
        if self._text_answers_differ is None:
            self._text_answers_differ = self._differs_without_media(case)
        return causes.LANGUAGE_MODEL if self._text_answers_differ else causes.TOWER

    def _differs_without_media(self, case: Case) -> bool | None:
        """A control, which tells the tower from the language model. None if it shows nothing."""
        replies = self._servers.ask(case.with_media(lambda _: []))
        ours, theirs = replies.gateway, replies.vllm
        if not (isinstance(ours, Answer) and isinstance(theirs, Answer)):
            return None
        if ours.prompt_ids != theirs.prompt_ids:
            return None
        return self._compare(ours, theirs).verdict not in _AGREEING

    def _compare(self, ours: Answer, theirs: Answer) -> Agreement:
        tolerance = self._tolerance
        if tolerance is None:
            tolerance = default_tolerance(ours, theirs)
        self._tally.tolerance = max(self._tally.tolerance, tolerance)
        return compare_answers(ours, theirs, tolerance)
