"""Estimates what a gateway would save on a mix of requests, and says whether that pays."""

from dataclasses import dataclass

from mmstitch_cli.compare.timing import Timings

NO_IMAGES_VERDICT = "mmstitch would not pay: no request has an image."
_WORTHWHILE_RATIO = 1.1  # less is within the noise of a few samples


@dataclass(frozen=True)
class Mix:
    """What the traffic is made of, in shares from 0 to 1."""

    with_images: float  # of the requests
    repeats: float  # of the images


@dataclass(frozen=True, kw_only=True)
class Payoff:
    """The mean time to the first token over a mix, in milliseconds."""

    mix: Mix
    gateway_ms: float
    one_server_ms: float  # stock vLLM, if its own caches still hold every image that returns
    fleet_ms: float  # if they never do: each repeat reaches another replica, or comes too late
    break_even_share: float | None  # of repeats, for such a fleet; None if no share is enough

    @property
    def ratio(self) -> float:
        return self.one_server_ms / self.gateway_ms

    @property
    def fleet_ratio(self) -> float:
        return self.fleet_ms / self.gateway_ms

    @property
    def verdict(self) -> str:
        if not self.mix.with_images:
            return NO_IMAGES_VERDICT
        if self.ratio >= _WORTHWHILE_RATIO:
            return "mmstitch would pay, even in front of one vLLM server."
        if self.fleet_ratio >= _WORTHWHILE_RATIO:
            return (
                "mmstitch would not pay in front of one vLLM server that still holds the repeats. "
                "It would where they reach other replicas, or return after vLLM has dropped them."
            )
        if not self.mix.repeats:
            return "mmstitch would not pay: no image repeats, and new ones gain little or nothing."
        return "mmstitch would not pay: even if vLLM kept no image, it would gain under 10%."


def estimate_payoff(timings: Timings, mix: Mix) -> Payoff | None:
    """None if a kind of request that the mix has was not timed."""
    new, repeated, text = timings.new, timings.repeated, timings.text
    if (mix.with_images > 0 and not new) or (mix.with_images < 1 and not text):
        return None

    gateway = one_server = fleet = 0.0
    if mix.with_images < 1:
        gateway += (1 - mix.with_images) * text.gateway_ms
        one_server += (1 - mix.with_images) * text.vllm_ms
        fleet += (1 - mix.with_images) * text.vllm_ms
    if mix.with_images > 0:
        new_share = mix.with_images * (1 - mix.repeats)
        repeated_share = mix.with_images * mix.repeats
        gateway += new_share * new.gateway_ms + repeated_share * repeated.gateway_ms
        one_server += new_share * new.vllm_ms + repeated_share * repeated.vllm_ms
        fleet += mix.with_images * new.vllm_ms
    return Payoff(
        mix=mix,
        gateway_ms=gateway,
        one_server_ms=one_server,
        fleet_ms=fleet,
        break_even_share=_break_even_share(timings) if new else None,
    )


def _break_even_share(timings: Timings) -> float | None:
    """Where the gain on repeats makes up for the loss on new images."""
    loss = timings.new.gateway_ms - timings.new.vllm_ms
    gain = timings.new.vllm_ms - timings.repeated.gateway_ms
    if loss <= 0:
        return 0.0
    return loss / (loss + gain) if gain > 0 else None
