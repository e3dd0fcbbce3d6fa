"""All that a run has found, and what follows from it."""

from dataclasses import dataclass, field

from mmstitch_cli.compare import causes
from mmstitch_cli.compare.exactness import Tally
from mmstitch_cli.compare.payoff import NO_IMAGES_VERDICT, Mix, Payoff, estimate_payoff
from mmstitch_cli.compare.request_file import BadLine
from mmstitch_cli.compare.timing import Timings
from mmstitch_cli.compare.traffic import Traffic

# Probes say nothing of anyone's traffic. Each timed one is sent once new, and once again.
_PROBE_MIX = Mix(with_images=1, repeats=0.5)
_RARE_SHARE = 0.05


@dataclass
class Results:
    """A run fills it as it goes, so that one that is cut short still has a report."""

    traffic: Traffic | None  # None for probes
    wants_times: bool  # False with --samples 0
    tally: Tally = field(default_factory=Tally)
    timings: Timings = field(default_factory=Timings)
    bad_lines: int = 0
    bad_line_examples: list[BadLine] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    stopped_by: str | None = None  # the failure that ended the run early

    @property
    def payoff(self) -> Payoff | None:
        traffic = self.traffic
        if traffic is None:
            return estimate_payoff(self.timings, _PROBE_MIX)
        if not traffic.requests:
            return None
        mix = Mix(traffic.with_media / traffic.requests, traffic.repeat_share or 0)
        return estimate_payoff(self.timings, mix)

    @property
    def verdict(self) -> str | None:
        """Whether mmstitch would pay. Traffic without images needs no timing to tell."""
        if self.traffic and self.traffic.requests and not self.traffic.with_media:
            return None if self.stopped_by else NO_IMAGES_VERDICT
        payoff = self.payoff
        return payoff.verdict if payoff else None

    @property
    def shortfall(self) -> str | None:
        """Why the run is no pass, even if nothing differs."""
        tally = self.tally
        if self.stopped_by:
            return self.stopped_by
        if tally.vllm_takes_no_images and not tally.with_media:
            return (
                "no image was compared, because vLLM takes none: give --vllm-url a server "
                """without --limit-mm-per-prompt '{"image": 0}'"""
            )
        if not tally.requests:
            why = "vLLM refused every request" if tally.skipped else "the file has no request"
            return f"nothing was compared: {why}"
        if self.traffic is None and not tally.with_media:
            return "no image was compared: vLLM refused every probe that has one"
        if self.traffic and self.traffic.with_media and not tally.with_media:
            return (
                "no image was compared: vLLM refused every request that has one, "
                "or --limit left them out"
            )
        if self.bad_lines:
            first = self.bad_line_examples[0].name
            return f"{self.bad_lines} line(s) could not be read, from {first} on"
        return None

    @property
    def exit_status(self) -> int:
        found = set(self.tally.causes)
        if self.stopped_by:  # a server that is going away may refuse a request first
            found.discard(causes.REFUSED)
        if found:
            return 1
        return 2 if self.shortfall else 0

    @property
    def notes(self) -> list[str]:
        """What a reader must know to trust the figures."""
        notes = list(self.warnings)
        if self.tally.without_logprobs:
            notes.append(
                f"{self.tally.without_logprobs} answer(s) were compared as text alone, so a small "
                "change in the tower may not show. Log-probabilities need --backend vllm."
            )
        if 0 < self.tally.causes[causes.TOWER] < _RARE_SHARE * self.tally.with_media:
            notes.append(
                "Other tower weights would show in most requests with an image. So few point to "
                "those files, or to rounding, for which you may raise --tolerance."
            )
        if self.traffic and self.traffic.videos:
            notes.append("Videos are compared, but not timed. The estimate takes them for images.")
        if self.traffic and self.traffic.is_full:
            notes.append("Repeats are counted only of the first million distinct images.")
        notes += (f"Not timed: {reason}" for reason in dict.fromkeys(self.timings.untimed))
        if self.wants_times and self.tally.requests and not (self.verdict or self.stopped_by):
            kind = "without an image" if self.timings.new else "with an image"
            notes.append(
                f"No request {kind} was timed, so there is no estimate of what mmstitch would "
                "save. It needs one that both servers answer, within any --limit."
            )
        if self.tally.without_logprobs and self.payoff:
            notes.append(
                "With --backend local, the gateway's times are transformers', not vLLM's. Judge "
                "whether it pays with --backend vllm."
            )
        if self.timings.repeats_missed:
            notes.append("The gateway encoded repeated images again: see `mmstitch cache stats`.")
        if self.tally.differences and self.payoff:
            notes.append("The two sides may not do the same work: time them again once they agree.")
        if self.timings.new:
            notes.append(
                "Times are of one request at a time, without downloads or prefix-cache hits. On a "
                "repeat, the vLLM behind the gateway may still hold the rows; another replica "
                "would first read them from Redis."
            )
        return notes
