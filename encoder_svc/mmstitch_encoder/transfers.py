"""Copies to and from the device, its streams and its faults. On a CPU they do nothing."""

import torch


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory the copy is queued like a kernel, and the host goes on to the next."""
    if device.type != "cuda":
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """torch keeps pinned blocks for reuse, so only the first copy of a size pays for pinning."""
    if not tensor.is_cuda:
        return tensor
    on_host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    on_host.copy_(tensor, non_blocking=True)
    # A blocking event puts the thread to sleep. Any other wait for the device spins a core.
    copied = torch.cuda.Event(blocking=True)
    copied.record()
    copied.synchronize()
    return on_host


def use_own_stream() -> None:
    """From now on this thread's copies and kernels wait for no other thread's."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # the weights may still be on their way
        torch.cuda.set_stream(torch.cuda.Stream())


def device_fault() -> str | None:
    """Some CUDA errors, such as an ECC fault, fail every later call in the process."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None
