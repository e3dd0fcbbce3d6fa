"""`make bench-limits`: how soon a request past each size limit is refused, under a memory cap."""

import tempfile
import time
from pathlib import Path

import psutil

from tests.support import checkpoints, oversize
from tests.support.processes import up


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
    verdict = "met" if slowest < 1 else "MISSED"
    print(f"Slowest, with its upload: {slowest:.2f} s; target 1 s: {verdict}")


main()
