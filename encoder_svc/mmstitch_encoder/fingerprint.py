"""The fingerprint: a digest of everything but the image that decides an embedding's values.

It is part of every cache key, so a change to its inputs empties every user's cache.
"""

import hashlib
import json
from collections.abc import Mapping

from mmstitch.models.model import Model
from mmstitch.models.variants import Variant
from mmstitch.models.video_variants import VideoVariant
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.towers.nn.patches import PixelConfig
from mmstitch_encoder.weights import Weights

# Raise it when decoding, resizing or a tower gives other values for the same file.
NUMERICS_VERSION = 1
# The same for scanning, sampling, decoding and resizing a video. It leaves images' entries valid.
VIDEO_NUMERICS_VERSION = 1


def fingerprint(model: Model, tower: Tower, weights: Weights) -> str:
    """The digest of weights, dtype and settings that is part of each cache key.

    The model's name and path are left out, so that copies share their entries.
    Of the geometry and the configs, only the fields that they list as `facts` go in.
    """
    inputs = {
        "numerics": NUMERICS_VERSION,
        "family": model.family_name,
        "dtype": str(weights.dtype),
        "geometry": model.family.geometry.fact_values(),
        "settings": [config.fact_values() for config in tower.configs],
        "tensors": weights.digests,
    }
    return _digest(inputs)


def variant_fingerprint(fleet_fingerprint: str, variant: Variant) -> str:
    """The fingerprint under a request's image options. Those of the fleet leave it as it is."""
    if not variant.overrides:
        return fleet_fingerprint
    return _digest({"fleet": fleet_fingerprint, "geometry": variant.geometry.fact_values()})


def video_fingerprint(fleet_fingerprint: str, variant: VideoVariant, pixels: PixelConfig) -> str:
    """The fingerprint of videos under one choice of sampling and size."""
    inputs = {
        "fleet": fleet_fingerprint,
        "numerics": VIDEO_NUMERICS_VERSION,
        "video": variant.geometry.fact_values(),
        "pixels": pixels.fact_values(),
    }
    return _digest(inputs)


def _digest(inputs: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]
