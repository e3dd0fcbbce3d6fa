"""Rows pass from the scheduler to its workers. tests/vllm does it inside vLLM."""

import mmap
import multiprocessing
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from mmstitch.types.results import Dtype
from mmstitch_vllm.handover import RowReceiver, RowSender, SharedRows
from mmstitch_vllm.loads import ItemRows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the shared memory needs Linux")

SIZE = mmap.PAGESIZE  # of an entry, and of all the memory
VALUES = np.arange(SIZE // 4, dtype=np.float32).reshape(-1, 8)
CPU = torch.device("cpu")


def send(sender, first_row=0):
    """The parcel of an entry that fills the arena, and of which the scheduler keeps nothing."""
    buffer = sender.arena.allocate(SIZE) if is_full(sender) else sender.arena.try_allocate(SIZE)
    buffer[:] = VALUES.tobytes()
    rows = ItemRows(Dtype.FLOAT32, VALUES[first_row:].shape, buffer[first_row * 32 :])
    return sender.pack(rows)


def is_full(sender):
    return sender.arena.try_allocate(SIZE) is None


def worker_of(sender, dtype=torch.float32):
    receiver = RowReceiver(CPU, dtype)
    receiver.attach(sender.shared_path)
    return receiver


def test_memory_is_reused_only_once_every_worker_has_dropped_its_rows():
    sender = RowSender(SIZE, local_workers=3)
    workers, handle = [worker_of(sender) for _ in range(3)], send(sender, first_row=5)
    views = [worker.unpack(handle)[1:] for worker in workers]
    while views:
        assert is_full(sender)
        np.testing.assert_array_equal(views.pop(), VALUES[6:])
        for worker in workers:
            sender.release_leases(worker.take_finished_leases())
    assert not is_full(sender)


def test_rows_that_a_worker_converts_are_returned_at_once():
    sender = RowSender(SIZE, local_workers=1)
    worker = worker_of(sender, torch.float64)
    rows = worker.unpack(send(sender))
    sender.release_leases(worker.take_finished_leases())
    sender.arena.try_allocate(SIZE)[:] = bytes(SIZE)
    assert rows.dtype == torch.float64
    np.testing.assert_array_equal(rows, VALUES)


def test_a_worker_in_another_process_holds_the_memory_while_its_tensor_lives():
    code = """
import sys, torch
from multiprocessing.connection import Connection
from mmstitch_vllm.handover import RowReceiver

scheduler = Connection(int(sys.argv[1]))
worker = RowReceiver(torch.device("cpu"), torch.float32)
worker.attach(scheduler.recv())
rows = worker.unpack(scheduler.recv())
scheduler.send((rows.tolist(), worker.take_finished_leases()))
scheduler.recv()
del rows
scheduler.send(worker.take_finished_leases())
"""
    sender, (ours, theirs) = RowSender(SIZE, local_workers=1), multiprocessing.Pipe()
    command = [sys.executable, "-c", code, str(theirs.fileno())]
    with subprocess.Popen(command, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        ours.send(sender.shared_path)
        handle = send(sender, first_row=5)
        assert isinstance(handle, SharedRows)
        ours.send(handle)
        rows, leases = ours.recv()
        sender.release_leases(leases)
        assert (rows, is_full(sender)) == (VALUES[5:].tolist(), True)
        ours.send("drop the rows")
        sender.release_leases(ours.recv())
    assert not is_full(sender)


@pytest.mark.parametrize("cause", ["remote workers", "no shared memory", "no room"])
def test_rows_outside_the_shared_memory_go_as_a_tensor(cause, monkeypatch):
    def forbidden(_):
        raise PermissionError

    if cause == "no shared memory":
        monkeypatch.setattr(os, "memfd_create", forbidden)
    sender = RowSender(SIZE, local_workers=None if cause == "remote workers" else 1)
    if cause == "no room":
        send(sender)
    handle, worker = send(sender, first_row=5), RowReceiver(CPU, torch.float32)
    assert isinstance(handle, torch.Tensor)
    assert is_full(sender)
    np.testing.assert_array_equal(worker.unpack(handle), VALUES[5:])
    assert worker.take_finished_leases() == []
