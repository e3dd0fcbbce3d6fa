"""What runs the language model on a stitched prompt."""

from mmstitch.model import Model
from mmstitch.settings import BackendSettings
from mmstitch_gateway.backends.base import Backend


def load_backend(model: Model, settings: BackendSettings) -> Backend | None:
    if settings.backend == "none":
        return None
    from mmstitch_gateway.backends.local.backend import LocalBackend  # imports torch

    return LocalBackend(model, settings.dtype)
