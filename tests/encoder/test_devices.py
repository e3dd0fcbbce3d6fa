"""Which device the tower runs on."""

import logging

import pytest
import torch

from mmstitch.errors import SetupError
from mmstitch.runtime.hardware import choose_device
from tests.support import processes

without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")


@pytest.fixture
def broken_driver(monkeypatch):
    """A CUDA build of torch, on a machine whose driver is too old for it."""

    def refuse(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old\nPlease update it")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", refuse)


@without_gpu
def test_an_encoder_that_was_promised_a_gpu_refuses_to_start_without_one(tiny):
    port = processes.free_ports()
    done = processes.run("serve", "encoder", "--model", tiny, "--port", port, "--device", "cuda")
    assert done.returncode != 0
    assert "--device cuda: no usable GPU, because torch" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_refusal_gives_the_drivers_reason(broken_driver):
    with pytest.raises(SetupError, match=r"CUDA 13\.0, says: The NVIDIA driver .* too old$"):
        choose_device(torch, "cuda")


def test_auto_says_why_it_takes_the_cpu(broken_driver, caplog):
    assert choose_device(torch, "auto") == "cpu"
    assert "driver on your system is too old" in caplog.text


async def test_the_encoder_logs_its_device(services, tiny, caplog):
    with caplog.at_level(logging.INFO):
        await services.encoder(tiny, device="cpu")
    assert "the tower runs on cpu" in caplog.text
