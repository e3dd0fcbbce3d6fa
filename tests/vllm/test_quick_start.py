"""The README's quick start, on its own ports, in a new environment outside the checkout.

VLLM_COMMAND stands for `vllm serve`. Step 2's `pip` installs into a folder for that server's
PYTHONPATH, so that vLLM's environment stays as it is.
"""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import httpx
import pytest

from tests.support import needs
from tests.support.pictures import SAMPLES, as_file, opened
from tests.support.processes import Process, environment
from tests.support.vllm import START_SECONDS

pytestmark = pytest.mark.vllm

ROOT = Path(__file__).parents[2]
SCRIPT = re.search(r"## Quick start.+?```sh\n(.+?)```", (ROOT / "README.md").read_text(), re.S)[1]
PORTS = (6379, 8100, 8000, 8001, 8002, 8003)


@pytest.fixture(autouse=True)
def default_ports():
    for port in PORTS:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            needs.missing(f"the quick start needs port {port}, which is in use")


@pytest.fixture(params=["wheel", "git", "clone"])
def package(request, tmp_path):
    if request.param == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        return next(tmp_path.glob("*.whl")).as_uri()
    # git has the last commit, and older pips insist on a host.
    return f"git+file://localhost{ROOT}" if request.param == "git" else ROOT.as_uri()


@pytest.fixture
def terminal(tmp_path):
    """The variables of a terminal in which a new environment is active."""
    folder = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    program, *arguments = shlex.split(os.environ["VLLM_COMMAND"])
    serve = shlex.join([shutil.which(program), *arguments])
    (folder / "bin/vllm").write_text(f'#!/bin/sh\nshift\nexec {serve} "$@"\n')
    (folder / "bin/vllm").chmod(0o755)
    # The tests' own build of torch, which may be one without CUDA's gigabytes.
    (folder / "constraints.txt").write_text(f"torch=={version('torch')}\n")
    yield {
        "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": "",
        "PIP_CONSTRAINT": folder / "constraints.txt",
        "PIP_COMPILE": "false",
        "PIP_QUIET": 1,
    }
    shutil.rmtree(folder)


def save_photos(folder):
    """Strips, because four tiles and the whole view are the fewest that SmolVLM encodes."""
    drawing = opened((SAMPLES / "twins" / "colour.png").read_bytes()).convert("RGB")
    (folder / "photos").mkdir()
    for name, height in {"photo.jpg": 190, "photos/same.jpg": 190, "photos/new.jpg": 120}.items():
        (folder / name).write_bytes(as_file(drawing.resize((800, height)), "JPEG"))


def test_it_runs_as_written(package, terminal, smolvlm, tmp_path):
    needs.program("redis-server")
    exports, *steps = re.split(r"^# \d\. .*\n", SCRIPT, flags=re.MULTILINE)
    exports = re.sub("PACKAGE=.*", f"PACKAGE={package}", exports)
    redis, vllm, services, commands = (exports + step.strip() for step in steps)
    plugin = tmp_path / "plugin"
    vllm = f'pip() {{ command pip "$@" --target {plugin}; }}\n{vllm}'
    save_photos(tmp_path)

    def start(step, **variables):
        """The step's last command takes the shell's place, so that it can be stopped."""
        before, last = step.replace("\\\n", "").replace(",\n", ",").rsplit("\n", 1)
        return Process("-ec", f"{before}\nexec {last}", program="bash", **terminal | variables)

    with start(redis), start(vllm, PYTHONPATH=plugin) as server, start(services) as stack:
        server.wait_for("Application startup complete", START_SECONDS)
        stack.wait_for("mmstitch is ready", START_SECONDS)
        done = subprocess.run(
            ["bash", "-ec", commands],
            env=environment(**terminal),
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=START_SECONDS,
        )
        metrics = httpx.get("http://127.0.0.1:8000/metrics", trust_env=False).text
        assert "serves, by connector" in stack.output

    assert done.returncode == 0, done.stderr
    assert "1 encoded, 1 cached, 0 skipped, 0 failed" in done.stdout
    assert re.findall(r"photo.jpg: cache (\w+), (\d) of 5", done.stderr) == [
        ("miss", "5"),
        ("redis", "0"),
    ]
    assert len(re.findall(r"prompt tokens, [1-9]\d* generated", done.stderr)) == 2
    assert "mmstitch_inline_repeats_total 0.0" in metrics
    assert not re.search("^mmstitch_prompt_mismatches.* [1-9]", metrics, re.MULTILINE)
