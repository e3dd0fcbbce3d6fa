"""The time to a first token with a fast tower, beside the same vLLM server's own chat route."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from bench.fast_fleet import FastFleet, can_start_vllm, fast_fleet, question_about
from bench.inputs import screenshot
from bench.options import Options
from bench.report import Report
from mmstitch import Size
from mmstitch_cli.bench.photos import photo

NEW, IN_REDIS, SEEN = "new", "in Redis", "seen by this vLLM"
IMAGES = {
    "1280x720 PNG": (
        partial(screenshot, size=Size(1280, 720)),
        {NEW: 0.9, IN_REDIS: 1.6, SEEN: 0.95},
    ),
    "12 MP JPEG": (photo, {NEW: 1.0, IN_REDIS: 2.5, SEEN: 1.0}),
}
# Enough to fill Redis and the encoder's memory tier, as they are on a server that has been up.
WARM_UP_IMAGES = 40
REDIS_BYTES = 2**29
# Or one side's background work, such as our write to Redis, would count against the other.
PAUSE_SECONDS = 0.15


def run(options: Options, report: Report) -> None:
    if can_start_vllm("First token"):
        with fast_fleet(servers=1, redis_bytes=REDIS_BYTES) as fleet:
            compare(fleet, options, report)


def compare(fleet: FastFleet, options: Options, report: Report) -> None:
    for seed in range(options.seed + 10_000, options.seed + 10_000 + WARM_UP_IMAGES):
        body = question_about([photo(seed, 1280, 720)])
        lengths = {ask(body)["usage"]["prompt_tokens"] for ask in _sides(fleet).values()}
        if len(lengths) > 1:
            raise SystemExit(f"the two sides' prompts differ in length: {lengths}")
    for name, (make_image, targets) in IMAGES.items():
        times = _measure(fleet, make_image, options)
        for case, target in targets.items():
            ours, stock = (statistics.median(times[case, side]) for side in ("ours", "stock"))
            report.row(f"First token, {name}, {case}", ours, "stock vLLM", stock, target)


def _sides(fleet: FastFleet, source: str | None = None) -> dict[str, Callable[[bytes], dict]]:
    return {"ours": partial(fleet.ask_gateway, source=source), "stock": fleet.ask_stock}


def _measure(
    fleet: FastFleet, make_image: Callable[[int], bytes], options: Options
) -> dict[tuple[str, str], list[float]]:
    """Milliseconds, by case and side. The sides' order reverses with each round."""
    times = defaultdict(list)
    for turn in range(options.rounds):
        first, second = (make_image(options.seed + 2 * turn + index) for index in range(2))
        # Into Redis alone, as another replica would leave it.
        fleet.client.warm(second, allow_eviction=True)
        cases = [(NEW, first, "miss"), (SEEN, first, None), (IN_REDIS, second, "redis")]
        for case, image, source in cases:
            sides = list(_sides(fleet, source).items())
            for side, ask in reversed(sides) if turn % 2 else sides:
                body = question_about([image])
                time.sleep(PAUSE_SECONDS)
                start = time.perf_counter()
                ask(body)
                times[case, side].append((time.perf_counter() - start) * 1000)
    return times
