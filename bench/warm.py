"""`make bench-warm`: whether `mmstitch warm` needs more memory for ten times the files."""

import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

import psutil

from mmstitch import Client
from tests.support import checkpoints
from tests.support.pictures import png
from tests.support.processes import MMSTITCH, Process, up

COUNTS = (1_000, 10_000)


def warm(stack: Process, folder: Path) -> tuple[dict[str, int], float, float]:
    """The summary, the command's peak megabytes, and its files a second."""
    command = [MMSTITCH, "warm", "--gateway", stack.gateway, "--json", str(folder)]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(
        [*command, "--report", f"{folder}.jsonl"], stdout=PIPE, stderr=DEVNULL
    ) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        summary = json.loads(process.stdout.read())
    return (
        summary,
        peak / 1e6,
        (summary["encoded"] + summary["cached"]) / (time.perf_counter() - start),
    )


def encodes(stack: Process) -> int:
    with Client(stack.gateway) as client:
        return sum(replica.encoder.misses for replica in client.cache_stats())


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # A tiny tower, so that the command is measured and not the model.
        model = checkpoints.idefics3(Path(scratch, "model"), longest_edge=32)
        peaks = []
        with up(model, "--backend", "none", OMP_NUM_THREADS=1) as stack:
            for count in COUNTS:
                folder = Path(scratch, str(count))
                folder.mkdir()
                for index in range(count):
                    (folder / f"{index}.png").write_bytes(png(48, 32, count + index))
                for run in ("first run", "second run"):
                    before = encodes(stack)
                    summary, peak, rate = warm(stack, folder)
                    peaks.append(peak)
                    print(
                        f"{count:>6} files, {run:<10}  peak {peak:5.1f} MB  {rate:4.0f} files/s  "
                        f"{encodes(stack) - before} encoded by the encoder's count, "
                        f"{summary['uploaded_bytes']} bytes uploaded",
                        flush=True,
                    )
    ratio = max(peaks[2:]) / max(peaks[:2])
    verdict = "met" if ratio <= 1.2 else "MISSED"
    print(f"Ten times the files: {ratio:.2f}x the memory; target 1.2x: {verdict}")


main()
