"""A video's first token, beside the same vLLM server's own chat route."""

import base64
import hashlib
import secrets
import statistics
import time
from collections import defaultdict
from functools import partial
from typing import Any

from bench import fast_model
from bench.fast_fleet import FastFleet, can_start_vllm, fast_fleet
from bench.inputs import chat_body
from bench.options import Options
from bench.report import Report
from bench.video.footage import QUESTION, padded
from mmstitch import Video
from tests.support import clips

NEW, CACHED = "new", "in Redis"
TARGETS = {NEW: 1.0, CACHED: 5.0}
# vLLM 0.32 keeps the template's start and end tokens around a video, which transformers drops.
STOCK_EXTRA_TOKENS = (0, 2)
REDIS_BYTES = 2**30
# Or one side's background work, such as our write to Redis, would count against the other.
PAUSE_SECONDS = 1


def compare(files: dict[str, bytes], options: Options, report: Report) -> None:
    if can_start_vllm("A video's first token"):
        with fast_fleet(1, REDIS_BYTES, fast_model.build_for_video) as fleet:
            _warm_up(fleet)
            for name, file in files.items():
                _measure(fleet, name, file, options, report)


def _question_about(file: bytes) -> bytes:
    """A request for one token. Its own system prompt keeps the prefix cache out of it."""
    url = "data:video/mp4;base64," + base64.b64encode(file).decode()
    parts = [{"type": "video_url", "video_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    system = {"role": "system", "content": secrets.token_hex(16)}
    return chat_body([system, {"role": "user", "content": parts}])


def _warm_up(fleet: FastFleet) -> None:
    body = _question_about(clips.clip(60, scale=4))
    fleet.ask_gateway(body)
    fleet.ask_stock(body)


def _measure(fleet: FastFleet, name: str, file: bytes, options: Options, report: Report) -> None:
    times = defaultdict(list)
    for turn in range(options.samples):
        new, cached = padded(file), padded(file)
        about_new = _question_about(new)
        sides = [
            (NEW, partial(_ask_about_new_frames, fleet), about_new),
            ("stock", fleet.ask_stock, about_new),
            (CACHED, partial(fleet.ask_gateway, source="redis"), _question_about(cached)),
        ]
        lengths = {}
        for side, ask, body in reversed(sides) if turn % 2 else sides:
            if side == CACHED:  # into Redis alone, as another replica would leave it
                fleet.client.warm(Video(cached), allow_eviction=True)
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            lengths[side] = ask(body)["usage"]["prompt_tokens"]
            times[side].append((time.perf_counter() - start) * 1000)
        if lengths["stock"] - lengths[NEW] not in STOCK_EXTRA_TOKENS:
            raise SystemExit(f"the two sides' prompts differ in length: {lengths}")
        time.sleep(PAUSE_SECONDS)
        fleet.client.evict([Video(sha256=hashlib.sha256(c).hexdigest()) for c in (new, cached)])
    stock = statistics.median(times["stock"])
    for case, target in TARGETS.items():
        ours = statistics.median(times[case])
        report.row(f"First token, {name}, {case}", ours, "stock vLLM", stock, target)


def _ask_about_new_frames(fleet: FastFleet, body: bytes) -> Any:
    """Each round's file has the same frames, so the tile cache must have been emptied."""
    reply = fleet.ask_gateway(body, source="miss")
    (video,) = reply["mmstitch"]["videos"]
    if video["pieces_encoded"] != video["pieces"]:
        raise SystemExit(f"meant to measure new frames, but some were cached: {video}")
    return reply
