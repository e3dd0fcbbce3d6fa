"""`make bench-gpu`: each tower at its released size, with random weights, beside transformers.

It needs no network and no Redis. Without a GPU it runs tiny towers, which shows only that it works.
"""

import argparse
import gc
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

from bench.arithmetic import counting_operations, matrix_rate
from bench.measure import interleaved
from bench.report import verdict
from mmstitch_cli.bench.photos import photo
from mmstitch_encoder.scheduling import batcher
from tests.support.real_sizes import TOWERS
from tests.support.towers import DEVICE, FLOAT32_PARITY, RandomTower, error

SIZES = [(640, 480), (480, 854), (1280, 720), (1024, 1024), (800, 600), (1920, 1080), (1080, 1440)]
SIZES = [*SIZES, (2048, 1536), *SIZES, (4000, 3000)]
PEER_BATCHES = (1, 8)
TARGET = 2


def measure(tower: RandomTower, files: list[bytes], dtype: str, rate: float, rounds: int) -> str:
    ours = tower.ours(dtype)
    with counting_operations() as counts:
        ours(files)  # this also warms it up
    sides = {"ours": ours}
    parity = ""
    if tower.has_reference:
        exact, theirs = tower.theirs("float32")(files[:2]), tower.theirs(dtype)
        allowed = FLOAT32_PARITY if dtype == "float32" else 2 * error(theirs(files[:2]), exact)
        if not (found := error(ours.in_one_batch(files[:2]), exact)) <= allowed:
            raise ArithmeticError(f"no parity: an error of {found:.1e}, over {allowed:.1e}")
        parity = f"error {found:.1e} of {allowed:.1e} allowed"
        for batch in PEER_BATCHES:
            try:
                theirs.fastest(files[:16], batch)
                sides[f"batches of {batch}"] = partial(theirs.fastest, batch=batch)
            except torch.OutOfMemoryError:  # Pixtral's class builds a dense mask over the batch
                continue
    seconds = {name: ms / 1000 for name, ms in interleaved(sides, [files] * rounds).items()}
    own = seconds.pop("ours")
    line = f"{len(files) / own:7.1f} images/s, {sum(counts) / own / rate:4.0%} of the matrix rate; "
    if not seconds:
        return line + "transformers has no class for it"
    how, best = min(seconds.items(), key=lambda item: item[1])
    line += f"transformers {len(files) / best:6.1f} in {how}: {best / own:.2f}x"
    if DEVICE == "cuda":
        line += f", target {TARGET}x: {verdict(best / own >= TARGET)}"
    return f"{line}; {parity}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("towers", nargs="*", default=TOWERS, help=", ".join(TOWERS))
    parser.add_argument("--images", type=int, default=64 if DEVICE == "cuda" else 4)
    parser.add_argument("--rounds", type=int, default=2 if DEVICE == "cuda" else 1)
    parser.add_argument("--dtype", default="bfloat16" if DEVICE == "cuda" else "float32")
    given = parser.parse_args(arguments)

    files = [photo(seed, *SIZES[seed % len(SIZES)]) for seed in range(given.images)]
    rate = matrix_rate(DEVICE, given.dtype)
    name = torch.cuda.get_device_name() if DEVICE == "cuda" else "No GPU: tiny towers on the CPU"
    print(
        f"{name}, {given.dtype}, torch {torch.__version__}, transformers {transformers.__version__}"
        f"\nMatrix rate {rate / 1e12:.2f} TFLOP/s. {len(files)} mixed JPEGs, from their bytes to "
        "rows on the host"
    )
    failed = []
    for preset in given.towers:
        with tempfile.TemporaryDirectory() as folder, patch.object(batcher, "logger") as log:
            try:
                line = measure(
                    RandomTower(preset, Path(folder)), files, given.dtype, rate, given.rounds
                )
                if log.warning.called:  # it was run again in halves, and the time means nothing
                    raise RuntimeError(f"a batch failed: {log.warning.call_args.args[-1]}")
            except Exception as cause:
                failed.append(preset)
                line = f"FAILED: {cause!r}"
        print(f"{preset:<17}", line, flush=True)
        gc.collect()
        torch.cuda.empty_cache()
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
