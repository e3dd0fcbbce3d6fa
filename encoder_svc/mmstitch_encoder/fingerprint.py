"""A digest of everything but the image that decides an embedding's values."""

import hashlib
import json
from dataclasses import asdict

from mmstitch.models.model import Model
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.weights import Weights

# Raise it when decoding, resizing or a tower gives other values for the same file.
NUMERICS_VERSION = 1


def fingerprint(model: Model, tower: Tower, weights: Weights) -> str:
    """The model's name and path are left out, so that copies share their entries."""
    facts = {
        "numerics": NUMERICS_VERSION,
        "family": model.family_name,
        "dtype": str(weights.dtype),
        "geometry": asdict(model.family.geometry),
        "settings": [config.model_dump(mode="json") for config in tower.settings],
        "tensors": weights.digests,
    }
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
