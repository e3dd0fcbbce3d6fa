import sys
from pathlib import Path

import pytest
import torch

from mmstitch.runtime.hardware import choose_dtype


@pytest.mark.skipif(sys.platform != "linux", reason="the reference is /proc/cpuinfo")
def test_auto_is_bfloat16_only_on_a_cpu_that_has_it_natively():
    is_native = "avx512_bf16" in Path("/proc/cpuinfo").read_text().split()
    assert choose_dtype(torch, "auto", "cpu") == ("bfloat16" if is_native else "float32")
