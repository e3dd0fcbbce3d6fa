"""The Dockerfiles' install steps, in a folder that stands for the image's /opt."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pictures import png
from tests.support.processes import run, up

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]


def build(name, opt):
    """Runs the first stage, on the files that .dockerignore lets in. Returns the entry point."""
    text = (ROOT / "deploy/docker" / name).read_text().replace("\\\n", "")
    (opt / "source").mkdir(parents=True)
    for kept in re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (ROOT / kept).is_dir() else shutil.copy)(
            ROOT / kept, opt / "source" / kept
        )
    stage = re.split("^FROM ", text, flags=re.MULTILINE)[1]
    assert re.findall("^COPY (.*)", stage, re.MULTILINE) == [". /opt/source"]
    for step in re.findall("^RUN (.*)", stage, re.MULTILINE):
        step = step.replace("/opt/", f"{opt}/").replace("python -m", f"{sys.executable} -m")
        # Compiling torch's bytecode would take as long as all the rest.
        step = step.replace("pip install", "pip install --quiet --no-compile")
        subprocess.run(step, shell=True, check=True, cwd=opt)
    shutil.rmtree(opt / "source")  # the last stage has only the environment
    assert re.findall("^USER (.*)", text, re.MULTILINE) == ["10001"]
    (entry,) = json.loads(re.search("^ENTRYPOINT (.*)", text, re.MULTILINE)[1])
    return opt / "venv/bin" / entry


def test_the_small_image_tokenizes_and_has_a_gateway_without_torch(tiny, reference, tmp_path):
    mmstitch = build("Dockerfile", tmp_path)
    python, image = mmstitch.with_name("python"), png(90, 40)
    (tmp_path / "a.png").write_bytes(image)
    assert "No module named 'torch'" in run("-c", "import torch", program=python).stderr
    assert "No module named 'av'" in run("-c", "import av", program=python).stderr
    flags = ("--model", tiny, "--image", "a.png", "--json")
    tokenized = run("tokenize", *flags, "What?", program=mmstitch, cwd=tmp_path)
    assert tokenized.stderr == ""
    assert json.loads(tokenized.stdout)["token_ids"] == reference.token_ids("What?", [image])
    assert run("-c", "import mmstitch_gateway.app, s3fs", program=python).returncode == 0
    assert "install mmstitch[encoder]" in run("up", "--model", tiny, program=mmstitch).stderr


def test_the_encoders_image_runs_all_three_services(tiny, reference, tmp_path, monkeypatch):
    monkeypatch.setenv("EXTRA", "video")  # as --build-arg does
    mmstitch, image = build("encoder.Dockerfile", tmp_path), png(90, 40)
    (tmp_path / "a.png").write_bytes(image)
    assert run("-c", "import av", program=mmstitch.with_name("python")).returncode == 0
    with up(tiny, program=mmstitch) as stack:
        flags = ("--gateway", stack.gateway, "--image", "a.png", "--max-tokens", 8)
        answer = run("ask", *flags, "What?", program=mmstitch, cwd=tmp_path).stdout
    assert answer.splitlines() == f"{reference.greedy('What?', [image], 8)[1]}\n".splitlines()
