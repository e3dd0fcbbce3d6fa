"""`make bench-gpu`: each tower at its released size, with random weights, beside transformers.

It needs no network and no Redis. Without a GPU it runs tiny towers, which shows only that it works.
"""

import argparse
import gc
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

from bench.arithmetic import counting_operations, matrix_rate
from bench.measure import interleaved
from bench.report import verdict
from mmstitch.memory.allocator import keep_freed_memory
from mmstitch_cli.bench.photos import photo
from mmstitch_encoder.scheduling import batcher
from tests.support.real_sizes import TOWERS
from tests.support.towers import DEVICE, FLOAT32_PARITY, Ours, RandomTower, Theirs, error

SIZES = [(640, 480), (480, 854), (1280, 720), (1024, 1024), (800, 600), (1920, 1080), (1080, 1440)]
SIZES = [*SIZES, (2048, 1536), *SIZES, (4000, 3000)]
PEER_BATCHES = (1, 8)
TARGET = 2


def measure(tower: RandomTower, files: list[bytes], dtype: str, rate: float, rounds: int) -> str:
    """One tower's line of the report."""
    ours = tower.ours(dtype)
    with counting_operations() as counts:
        ours(files)  # this also warms it up

    def speed(milliseconds: float) -> str:
        share = sum(counts) / (milliseconds / 1000) / rate
        return f"{len(files) / milliseconds * 1000:7.1f} images/s, {share:4.0%} of the matrix rate"

    if not tower.has_reference:
        times = interleaved({"ours": ours}, [files] * rounds)
        return f"{speed(times['ours'])}; transformers has no class for it"

    theirs = tower.theirs(dtype)
    parity = check_parity(tower, ours, theirs, files[:2], dtype)
    batch = best_batch(theirs, files[: len(SIZES)])
    sides = {"ours": ours, "theirs": partial(theirs.fastest, batch=batch)}
    times = interleaved(sides, [files] * rounds)
    their_speed = len(files) / times["theirs"] * 1000
    ratio = times["theirs"] / times["ours"]
    line = f"{speed(times['ours'])}; transformers {their_speed:6.1f} in batches of {batch}"
    line += f": {ratio:.2f}x"
    if DEVICE == "cuda":
        line += f", target {TARGET}x: {verdict(ratio >= TARGET)}"
    return f"{line}; {parity}"


def check_parity(
    tower: RandomTower, ours: Ours, theirs: Theirs, files: list[bytes], dtype: str
) -> str:
    """In half precision, our error may be twice that of transformers in the same dtype."""
    exact = tower.theirs("float32")(files)
    allowed = FLOAT32_PARITY if dtype == "float32" else 2 * error(theirs(files), exact)
    found = error(ours.in_one_batch(files), exact)
    if not found <= allowed:
        raise ArithmeticError(f"no parity: an error of {found:.1e}, over {allowed:.1e}")
    return f"error {found:.1e} of {allowed:.1e} allowed"


def best_batch(theirs: Theirs, files: list[bytes]) -> int:
    """The batch size with which transformers is fastest, once it has seen each shape."""
    sides = {}
    for batch in PEER_BATCHES:
        with suppress(torch.OutOfMemoryError):  # Pixtral's class builds a dense mask over the batch
            theirs.fastest(files, batch)
            sides[str(batch)] = partial(theirs.fastest, batch=batch)
    times = interleaved(sides, [files])
    return int(min(times, key=times.__getitem__))


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("towers", nargs="*", default=TOWERS, help=", ".join(TOWERS))
    parser.add_argument("--images", type=int, default=64 if DEVICE == "cuda" else 4)
    parser.add_argument("--rounds", type=int, default=2 if DEVICE == "cuda" else 1)
    parser.add_argument("--dtype", default="bfloat16" if DEVICE == "cuda" else "float32")
    given = parser.parse_args(arguments)

    keep_freed_memory()  # as the encoder does. Both sides gain from it.
    sizes = list(islice(cycle(SIZES), given.images))
    with ThreadPoolExecutor() as pool:
        files = list(pool.map(lambda seed: photo(seed, *sizes[seed]), range(given.images)))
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
