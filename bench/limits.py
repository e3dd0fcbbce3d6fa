"""`make bench-limits`: how soon an oversized request or a costly file is refused."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from bench.inputs import chat_body
from tests.support import checkpoints, harmful, oversize
from tests.support.pictures import png
from tests.support.processes import Process, tree_megabytes, up


def _costly_files(post: Callable[[bytes], str | None], stack: Process) -> None:
    bodies = {build.__name__: oversize.over_http([build()]) for build in harmful.COSTLY}
    escaped = {"type": "image_url", "image_url": harmful.escaped_data_url()}
    bodies["escaped_data_url"] = chat_body([{"role": "user", "content": [escaped]}])
    with ThreadPoolExecutor(1) as pool:
        for name, body in bodies.items():
            start, idle = time.perf_counter(), tree_megabytes(stack)
            refusal, peak, beside = pool.submit(post, body), idle, []
            while not refusal.done():
                asked = time.perf_counter()
                assert post(oversize.over_http([png(20, 9, len(beside))])) is None
                beside.append(time.perf_counter() - asked)
                peak = max(peak, tree_megabytes(stack))
            print(
                f"{name:<28}{time.perf_counter() - start:4.1f} s, {peak - idle:4.0f} MB more; "
                f"others took at most {max(beside):.2f} s; {refusal.result()[:75]}"
            )


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        up(checkpoints.idefics3(Path(scratch))) as stack,
        oversize.frontends(stack) as frontends,
    ):
        for frontend, send in frontends.items():
            assert send(frontend([oversize.SMALL])) is None
        for child in psutil.Process(stack.pid).children():
            oversize.cap_memory(child)
        slowest = 0.0
        for case, (named, build) in oversize.CASES.items():
            line = f"{case:<16}"
            for frontend, send in frontends.items():
                body = build(frontend)
                start = time.perf_counter()
                refusal = send(body)
                slowest = max(slowest, seconds := time.perf_counter() - start)
                assert named in refusal, refusal
                line += (
                    f"{frontend.__name__:>12} {len(body) / 1e6:6.1f} MB {seconds * 1000:6.0f} ms"
                )
                assert send(frontend([oversize.SMALL])) is None
            print(line, flush=True)
        _costly_files(frontends[oversize.over_http], stack)
    verdict = "met" if slowest < 1 else "MISSED"
    print(f"Slowest, with its upload: {slowest:.2f} s; target 1 s: {verdict}")


main()
