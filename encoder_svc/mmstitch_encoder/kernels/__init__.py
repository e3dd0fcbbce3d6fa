"""GPU kernels in Triton, for the steps that torch's own operations do slowly.

Only torch's CUDA builds come with Triton. So a caller first asks `can_run`, and then imports the
kernel's module. Each caller also has the same step in plain torch, which the tests compare with.

No kernel is specialised for a batch's or an image's size, so each is compiled once, at warm-up.
"""

import logging
from functools import cache

import torch

logger = logging.getLogger(__name__)

_OLDEST_GPU = (8, 0)  # Triton supports Ampere and later


def can_run(tensor: torch.Tensor) -> bool:
    """Whether these kernels run on the tensor's device."""
    return tensor.is_cuda and _triton_works(tensor.device)


@cache
def _triton_works(device: torch.device) -> bool:
    """Triton builds its launcher when it is first used, and needs a C compiler for that."""
    if torch.cuda.get_device_capability(device) < _OLDEST_GPU:
        return False
    try:
        from mmstitch_encoder.kernels.activations import quick_gelu

        quick_gelu(torch.ones(1, 1, device=device))
    except Exception as error:
        logger.warning("using torch's slower kernels, because Triton does not work: %s", error)
        return False
    return True
