"""A run's results, as text for people and as JSON."""

from collections.abc import Iterator
from dataclasses import asdict

from mmstitch_cli.compare.cases import JsonObject
from mmstitch_cli.compare.exactness import Tally
from mmstitch_cli.compare.payoff import Payoff
from mmstitch_cli.compare.results import Results
from mmstitch_cli.compare.timing import Times, Timings

_EXAMPLES_IN_TEXT = 3
_OUTCOMES = {0: "same", 1: "different", 2: "incomplete"}


def as_json(results: Results) -> JsonObject:
    tally, timings, payoff = results.tally, results.timings, results.payoff
    return {
        "outcome": _OUTCOMES[results.exit_status],
        "requests": tally.requests,
        "same_prompt_ids": tally.same_prompt_ids,
        "same_answers": tally.same_answers,
        "near_ties": tally.near_ties,
        "largest_drift": tally.largest_drift,
        "skipped": tally.skipped,
        "bad_lines": results.bad_lines,
        "causes": {cause.name: count for cause, count in tally.causes.most_common()},
        "differences": [
            asdict(difference) | {"cause": difference.cause.name, "fix": difference.cause.remedy}
            for difference in tally.differences
        ],
        "first_token_ms": {
            "new": _times_as_json(timings.new),
            "repeated": _times_as_json(timings.repeated),
            "text": _times_as_json(timings.text),
        },
        "repeat_share": results.traffic.repeat_share if results.traffic else None,
        "first_token_ratio": payoff.ratio if payoff else None,
        "fleet_first_token_ratio": payoff.fleet_ratio if payoff else None,
        "break_even_share": payoff.break_even_share if payoff else None,
        "verdict": results.verdict,
        "notes": [*_skipped_lines(tally, len(tally.skipped_examples)), *results.notes],
    }


def _times_as_json(times: Times) -> JsonObject | None:
    if not times:
        return None
    return {"vllm": times.vllm_ms, "gateway": times.gateway_ms, "samples": len(times)}


def as_text(results: Results) -> str:
    sections = [
        _count_lines(results),
        _difference_lines(results.tally),
        _timing_lines(results.timings),
        _payoff_lines(results),
        (f"Note: {note}" for note in results.notes),
        _closing_lines(results),
    ]
    paragraphs = ("\n".join(lines) for lines in sections)
    return "\n\n".join(filter(None, paragraphs))


def _count_lines(results: Results) -> Iterator[str]:
    tally = results.tally
    ties = f", of which {tally.near_ties} part at a near-tie" if tally.near_ties else ""
    yield f"Same prompt IDs  {tally.same_prompt_ids} of {tally.requests}"
    yield f"Same answers     {tally.same_answers} of {tally.requests}{ties}"
    if tally.largest_drift is not None:
        yield (
            f"Largest drift    {tally.largest_drift:.3f} in log-probability; "
            f"--tolerance is {tally.tolerance:g}"
        )
    yield from _skipped_lines(tally, _EXAMPLES_IN_TEXT)


def _skipped_lines(tally: Tally, most: int) -> Iterator[str]:
    shown = tally.skipped_examples[:most]
    for request, refusal in shown:
        yield f"Skipped {request}, which vLLM refuses with {refusal}"
    if tally.skipped > len(shown):
        yield f"Skipped {tally.skipped - len(shown)} more"


def _difference_lines(tally: Tally) -> Iterator[str]:
    for cause, count in tally.causes.most_common():
        yield f"Likely cause of {count} difference(s): {cause.summary}"
        yield f"  {cause.remedy}"
        examples = [difference for difference in tally.differences if difference.cause == cause]
        for difference in examples[:_EXAMPLES_IN_TEXT]:
            yield f"  {difference.request}: {difference.where}"
            yield f"    gateway  {difference.gateway}"
            yield f"    vLLM     {difference.vllm}"


def _timing_lines(timings: Timings) -> Iterator[str]:
    rows = {"new images": timings.new, "repeated images": timings.repeated, "text": timings.text}
    if any(rows.values()):
        yield f"{'First token, median':<22}{'vLLM':>11}{'gateway':>11}{'ratio':>8}  samples"
    for kind, times in rows.items():
        if times:
            ratio = times.vllm_ms / times.gateway_ms
            milliseconds = f"{times.vllm_ms:>8.0f} ms{times.gateway_ms:>8.0f} ms"
            spread = f"{len(times)}, from {min(times.ratios):.2f}x to {max(times.ratios):.2f}x"
            yield f"  {kind:<20}{milliseconds}{ratio:>7.2f}x  {spread}"


def _payoff_lines(results: Results) -> Iterator[str]:
    traffic, payoff = results.traffic, results.payoff
    if traffic is None and payoff:
        yield "Probes cannot tell your share of repeats: give a file for that. If half repeat:"
    elif traffic and traffic.repeat_share is not None:
        yield (
            f"{traffic.with_media} of the file's {traffic.requests} requests have images, and "
            f"{traffic.repeats} of its {traffic.files} images are repeats "
            f"({traffic.repeat_share:.0%})."
        )
    if payoff and payoff.mix.with_images:
        yield f"  If vLLM still holds every repeat: {_saving(payoff.one_server_ms, payoff)}"
        yield f"  If it holds none, as in a fleet:  {_saving(payoff.fleet_ms, payoff)}"
        if payoff.break_even_share:
            yield f"  Such a fleet breaks even at {payoff.break_even_share:.0%} repeats."


def _saving(vllm_ms: float, payoff: Payoff) -> str:
    saved = vllm_ms - payoff.gateway_ms
    verb = "saves" if saved >= 0 else "adds"
    return f"{vllm_ms / payoff.gateway_ms:.2f}x; the gateway {verb} {abs(saved):.0f} ms a request"


def _closing_lines(results: Results) -> Iterator[str]:
    if results.exit_status == 1:
        differing = results.tally.causes.total()
        yield f"DIFFERENT: {differing} of {results.tally.requests} requests."
    elif results.shortfall:
        yield "INCOMPLETE: this is not a pass."
    else:
        yield "SAME: the gateway gives vLLM's prompts and answers."
    if results.verdict:
        yield results.verdict
