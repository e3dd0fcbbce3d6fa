"""The device and dtype to run on: one rule for the encoder and the local backend.

The caller hands torch in, because this package must import without it.
"""

import logging
from types import ModuleType

from mmstitch.errors import SetupError
from mmstitch.types.results import Dtype

logger = logging.getLogger(__name__)


def choose_device(torch: ModuleType, requested: str) -> str:
    """Either "cpu" or "cuda". Raises SetupError if "cuda" is requested, and cannot be used."""
    if requested == "cpu":
        return "cpu"
    problem = _cuda_problem(torch)
    if problem is None:
        return "cuda"
    if requested == "cuda":
        raise SetupError(f"--device cuda: no usable GPU, because {problem}")
    if torch.version.cuda:
        logger.warning("using the CPU, because %s", problem)
    return "cpu"


def choose_dtype(torch: ModuleType, requested: str, device: str) -> Dtype:
    """For "auto", bfloat16 where it is native. Emulated, it is far slower than float32."""
    if requested != "auto":
        return Dtype(requested)
    if device == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
    return Dtype.BFLOAT16 if has_bfloat16 else Dtype.FLOAT32


def describe_device(torch: ModuleType, device: str) -> str:
    """The device for a log line, with the GPU's name or the number of threads."""
    if device == "cuda":
        return f"cuda ({torch.cuda.get_device_name()})"
    return f"cpu ({torch.get_num_threads()} threads)"


def _cuda_problem(torch: ModuleType) -> str | None:
    """Why CUDA is unusable, or None. It runs a kernel: torch may have no code for a GPU it sees."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return f"torch, built for CUDA {torch.version.cuda}, says: {cause}"
    return None
