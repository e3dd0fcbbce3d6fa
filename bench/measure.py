"""Times several sides of a comparison in turn, so that a busy moment weighs on all alike."""

import io
import statistics
import time
from collections.abc import Callable, Mapping

import numpy as np
from PIL import Image


def interleaved(
    sides: Mapping[str, Callable[[bytes], object]], inputs: list[bytes]
) -> dict[str, float]:
    """Each side's median milliseconds over the inputs. The order reverses with each input."""
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for turn, data in enumerate(inputs):
        for name in reversed(list(sides)) if turn % 2 else sides:
            start = time.perf_counter()
            sides[name](data)
            samples[name].append((time.perf_counter() - start) * 1000)
    return {name: statistics.median(values) for name, values in samples.items()}


def photo(seed: int, width: int = 4000, height: int = 3000) -> bytes:
    """A JPEG with smooth shapes under sensor-like noise: about 3 MB at 12 megapixels."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(0, 230, (30, 40, 3), dtype=np.uint8))
    smooth = np.asarray(shapes.resize((width, height), Image.Resampling.BILINEAR))
    out = io.BytesIO()
    noise = random.integers(0, 18, smooth.shape, dtype=np.uint8)
    Image.fromarray(smooth + noise).save(out, "JPEG", quality=90)
    return out.getvalue()
