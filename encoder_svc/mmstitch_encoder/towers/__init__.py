"""Vision towers, from the top layer down:

- `families`: one module a family, named as in `mmstitch.models.families`.
- `backbones`: the transformers and projectors that several families share.
- `base`: the `Tower` interface, and how an image's embedding is assembled.
- `nn`: layers and kernels, which know no family.
"""

from importlib import import_module

from mmstitch.models.model import Model
from mmstitch_encoder.towers.base import Tower
from mmstitch_encoder.weights import Weights


def load_tower(model: Model, weights: Weights) -> Tower:
    """Call the `load` function of the model's family."""
    module = import_module(f"{__name__}.families.{model.family_name}")
    tower: Tower = module.load(model, weights)
    return tower
