"""Whether the services' peak memory grows with a video's length."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from bench.options import Options
from bench.report import verdict
from bench.video.footage import QUESTION, looped, padded
from mmstitch import Client, Sampling
from tests.support import bare_vllm, clips
from tests.support.processes import tree_megabytes, wait_until

LONGER, TARGET = 10, 1.5
SAMPLE_SECONDS = 0.02


def compare(model: Path, short: bytes, options: Options) -> None:
    """What a file's bytes cost is measured too, by padding the short clip to the long one's."""
    long = looped(short, LONGER)
    extra_bytes = len(long) - len(short)
    files = (short, padded(short, extra_bytes), long)
    usual, as_large, longer = (_peak_megabytes(model, file, options) for file in files)
    for_bytes = as_large - usual
    ratio = (longer - for_bytes) / usual
    print(
        f"Peak memory over idle: {usual:.0f} MB for the clip, and {longer:.0f} MB for one "
        f"{LONGER} times as long.\n"
        f"  Its {extra_bytes / 1e6:.0f} MB more of file take {for_bytes:.0f} MB. Apart from that: "
        f"{ratio:.2f}x  target at most {TARGET}x: {verdict(ratio <= TARGET)}"
    )


def _peak_megabytes(model: Path, file: bytes, options: Options) -> float:
    """Of new services and their workers, during one request by connector."""
    with bare_vllm.start(model, options.redis_url) as vllm:
        flags = ("--backend", "vllm", "--backend-url", vllm.url, "--namespace", secrets.token_hex())
        with (
            options.up(*flags, model=model) as stack,
            Client(stack.gateway) as client,
            ThreadPoolExecutor(1) as user,
        ):
            wait_until(lambda: "by connector" in stack.output, "the connector")
            ask = partial(client.generate, QUESTION, sampling=Sampling(1))
            ask(videos=[clips.clip(8)])  # starts the media workers
            idle = peak = tree_megabytes(stack)
            answer = user.submit(ask, videos=[file])
            while not answer.done():
                peak = max(peak, tree_megabytes(stack))
                time.sleep(SAMPLE_SECONDS)
            answer.result()
    return peak - idle
