"""Generated pictures."""

import hashlib
import io
from pathlib import Path

import numpy as np
from PIL import Image

SAMPLES = Path(__file__).parents[1] / "data" / "images"


def picture(width, height, seed=0):
    """Smooth colour under fine noise, so that a wrong resize, flip or tile order shows."""
    random = np.random.default_rng([seed, width, height])
    coarse = Image.fromarray(random.integers(0, 200, (5, 7, 3), dtype=np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + random.integers(0, 56, smooth.shape, dtype=np.uint8))


def as_file(image, format="PNG", **options):
    out = io.BytesIO()
    image.save(out, format, **({"compress_level": 1} if format == "PNG" else {}) | options)
    return out.getvalue()


def png(width, height, seed=0):
    return as_file(picture(width, height, seed))


def opened(data):
    return Image.open(io.BytesIO(data))


def sha256(data):
    return hashlib.sha256(data).hexdigest()
