"""The package as users get it, in fresh environments outside the checkout."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.pictures import png
from tests.support.processes import run, up

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=["wheel", "git"])
def source(request, tmp_path):
    if request.param == "git":
        return f"git+file://localhost{ROOT}"  # the last commit; older pips insist on a host
    # By way of the source distribution, which must therefore be complete too.
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    return next(tmp_path.glob("*.whl")).as_uri()


def test_the_base_tokenizes_without_torch_and_the_extras_run_up(source, tiny, reference, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python, mmstitch = (tmp_path / "env" / "bin" / name for name in ("python", "mmstitch"))
    image = png(90, 40)
    (tmp_path / "a.png").write_bytes(image)

    def install(extras):
        pins = ["--constraint", ROOT / "requirements-dev.txt"]
        command = [
            python,
            "-m",
            "pip",
            "install",
            "-q",
            "--no-compile",
            *pins,
            f"mmstitch{extras} @ {source}",
        ]
        subprocess.run(command, check=True, cwd=tmp_path)

    def command(*arguments):
        return run(*arguments, program=mmstitch, cwd=tmp_path)

    install("")
    assert "No module named 'torch'" in run("-c", "import torch", program=python).stderr
    tokenized = command("tokenize", "--model", tiny, "--image", "a.png", "--json", "What?")
    assert tokenized.stderr == ""
    assert json.loads(tokenized.stdout)["token_ids"] == reference.token_ids("What?", [image])
    assert run("-c", "import mmstitch_gateway.service", program=python).returncode == 0
    assert "install mmstitch[encoder]" in command("up", "--model", tiny).stderr

    install("[all]")
    with up(tiny, program=mmstitch) as stack:
        flags = ("--gateway", stack.gateway, "--image", "a.png", "--max-tokens", 8)
        answer = command("ask", *flags, "What?").stdout
    assert answer.splitlines() == f"{reference.greedy('What?', [image], 8)[1]}\n".splitlines()
