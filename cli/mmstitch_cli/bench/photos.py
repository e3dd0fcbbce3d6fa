"""Generated pictures that cost what photos cost, and share no tile."""

import io

import numpy as np
from PIL import Image


def photo(seed: int, width: int = 4000, height: int = 3000) -> bytes:
    """A JPEG with smooth shapes under sensor-like noise: 2.5 MB at 12 megapixels."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(0, 230, (30, 40, 3), dtype=np.uint8))
    smooth = np.asarray(shapes.resize((width, height), Image.Resampling.BILINEAR))
    out = io.BytesIO()
    noise = random.integers(0, 18, smooth.shape, dtype=np.uint8)
    Image.fromarray(smooth + noise).save(out, "JPEG", quality=90)
    return out.getvalue()
