"""What runs the language model on a stitched prompt."""

from mmstitch.models.model import Model
from mmstitch.settings import BackendSettings
from mmstitch_gateway.backends.base import Backend
from mmstitch_gateway.backends.vllm.backend import VllmBackend


def load_backend(model: Model, settings: BackendSettings) -> Backend | None:
    if settings.backend == "none":
        return None
    if settings.backend == "vllm":
        return VllmBackend(model, settings)
    from mmstitch_gateway.backends.local.backend import LocalBackend  # imports torch

    return LocalBackend(model, settings.dtype)
