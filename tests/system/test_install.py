"""The package as users get it. tests/deploy/test_images.py installs it and runs it."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]
SOURCES = ("src", "cli", "connector", "tokenizer_svc", "encoder_svc", "gateway")


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_the_wheel_has_every_file_of_every_package(source, tmp_path):
    if source == "git":  # the last commit; older pips insist on a host
        command = ["pip", "wheel", "--no-deps", "-w", tmp_path, f"git+file://localhost{ROOT}"]
    else:
        command = ["build", "--outdir", tmp_path, ROOT]
    subprocess.run([sys.executable, "-m", *command], check=True, cwd=tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = set(wheel.namelist())
    tracked = subprocess.check_output(["git", "ls-files", *SOURCES], cwd=ROOT, text=True).split()
    assert {name.partition("/")[2] for name in tracked} - packed == set()
