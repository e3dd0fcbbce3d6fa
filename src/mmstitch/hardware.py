"""The device and dtype to run on: one rule for the encoder and the local backend."""

from types import ModuleType

from mmstitch.results import Dtype


def choose_hardware(torch: ModuleType, requested_dtype: str) -> tuple[str, Dtype]:
    """The caller hands torch in, because this package must import without it."""
    if torch.cuda.is_available():
        device, has_bfloat16 = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        # Emulated bfloat16 is several times slower than float32.
        device, has_bfloat16 = "cpu", torch.cpu._is_avx512_bf16_supported()
    if requested_dtype == "auto":
        return device, Dtype.BFLOAT16 if has_bfloat16 else Dtype.FLOAT32
    return device, Dtype(requested_dtype)
