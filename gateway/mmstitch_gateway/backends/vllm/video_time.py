"""The `second_per_grid_ts` with which vLLM gives a Qwen2-VL or 2.5-VL video our time positions.

vLLM puts pair i at `int(i * second_per_grid_ts * tokens_per_second)`, in float64. transformers,
whose positions we follow, rounds each product to float32. So with the video's own value, vLLM would
put some pairs of a few clips in a hundred one position off. We work back from the positions.
"""

from collections.abc import Sequence

from mmstitch.models.checkpoint import Checkpoint

# What vLLM takes where config.json has no `tokens_per_second`, by model_type. For others it is 1.
_DEFAULT_TOKENS_PER_SECOND = {"qwen2_5_vl": 4}


def second_per_grid(position_times: Sequence[int], checkpoint: Checkpoint) -> float:
    """`position_times` has each pair's position on M-RoPE's time axis, counted from 0."""
    default = _DEFAULT_TOKENS_PER_SECOND.get(checkpoint.config["model_type"], 1)
    tokens_per_second: float = checkpoint.section("vision_config").get("tokens_per_second", default)
    return _time_step(position_times) / tokens_per_second


def _time_step(times: Sequence[int]) -> float:
    """A step for which `int(i * step)` is `times[i]`. If there is none, it is at most one off."""
    later = range(1, len(times))
    if not later:
        return 1.0
    lowest = max(times[i] / i for i in later)
    highest = min((times[i] + 1) / i for i in later)
    return (lowest + highest) / 2  # as far as can be from a product that rounding could tip
