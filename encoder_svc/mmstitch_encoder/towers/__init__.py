"""Vision towers. Each family has a module here, named as in `mmstitch.models.families`."""

from importlib import import_module

from mmstitch.models.model import Model
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.weights import Weights


def load_tower(model: Model, weights: Weights) -> Tower:
    tower: Tower = import_module(f"{__name__}.{model.family_name}").load(model, weights)
    return tower
