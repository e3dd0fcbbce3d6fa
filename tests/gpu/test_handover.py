"""The connector's copy from shared memory to a real GPU. tests/connector has the rest."""

import pytest
import torch

from mmstitch.types.results import Dtype
from mmstitch_vllm.handover import RowReceiver, RowSender
from mmstitch_vllm.loads import ItemRows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")

VALUES = torch.randn(1024, 4096, generator=torch.manual_seed(0)).bfloat16()
GPU_CYCLES = 10**9  # about half a second


def send(sender):
    buffer = sender.arena.allocate(VALUES.nbytes)
    buffer[:] = VALUES.view(torch.uint8).numpy().tobytes()
    return sender.pack(ItemRows(Dtype.BFLOAT16, tuple(VALUES.shape), buffer))


def test_memory_is_leased_until_the_gpu_has_copied_it():
    sender = RowSender(VALUES.nbytes, local_workers=1)
    worker = RowReceiver(torch.device("cuda"), torch.bfloat16)
    worker.attach(sender.shared_path)
    handle = send(sender)
    torch.empty_like(VALUES, device="cuda")  # so that the copy need not wait for an allocation

    torch.cuda._sleep(GPU_CYCLES)  # a forward pass, behind which the copy is queued
    rows = worker.unpack(handle)
    assert worker.take_finished_leases() == []

    torch.cuda.synchronize()
    sender.release_leases(worker.take_finished_leases())
    sender.arena.try_allocate(VALUES.nbytes)[:] = bytes(VALUES.nbytes)
    assert torch.equal(rows.cpu(), VALUES)


def test_rows_that_come_as_a_tensor_reach_the_gpu_in_its_dtype():
    sender = RowSender(VALUES.nbytes, local_workers=None)
    rows = RowReceiver(torch.device("cuda"), torch.float32).unpack(send(sender))
    assert rows.is_cuda
    assert torch.equal(rows.cpu(), VALUES.float())
