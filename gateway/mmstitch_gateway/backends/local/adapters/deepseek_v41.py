"""Refuses DeepSeek-V4.1, whose language model transformers does not have."""

from typing import NoReturn

import torch

from mmstitch.errors import SetupError
from mmstitch.models.model import Model


def load(model: Model, dtype: torch.dtype) -> NoReturn:
    raise SetupError(
        "the local backend cannot run DeepSeek-V4.1, because transformers has no class for its "
        "language model; use --backend vllm, or --backend none and Prepare"
    )
