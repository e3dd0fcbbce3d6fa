"""The release workflow: its lint, and those of its steps that need neither GitHub nor Docker."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from mmstitch import __version__
from tests.support import manifests, needs
from tests.support.chart import EVERYTHING
from tests.support.processes import run

pytestmark = pytest.mark.deploy

ROOT = Path(__file__).parents[2]
WORKFLOW = ROOT / ".github/workflows/release.yaml"
JOBS = yaml.safe_load(WORKFLOW.read_text())["jobs"]


@pytest.fixture
def checkout(tmp_path):
    """A copy of the tracked files, which the steps may change."""
    folder = tmp_path / "checkout"
    for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    return folder


def run_step(name, checkout, tag=f"v{__version__}", **variables):
    """Runs a step of the job `packages` as GitHub does, on the push of `tag`."""
    (step,) = (step for step in JOBS["packages"]["steps"] if step.get("id") == name)
    variables |= {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GITHUB_EVENT_NAME": "push",
        "GITHUB_REF_NAME": tag,
        "GITHUB_REPOSITORY_OWNER": "Example",
        "GITHUB_OUTPUT": checkout.parent / "output",
    }
    return run("-eo", "pipefail", "-c", step["run"], program="bash", cwd=checkout, **variables)


def test_actionlint_accepts_it():
    shellcheck = f"-shellcheck={needs.program('shellcheck')}"
    done = run(shellcheck, WORKFLOW, program=needs.program("actionlint"), cwd=ROOT)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="the steps use GNU's sed and a recent bash")
def test_it_builds_a_wheel_and_a_chart_that_names_the_images_that_it_builds(checkout, chart):
    assert run_step("names", checkout).returncode == 0
    lines = (checkout.parent / "output").read_text().splitlines()
    outputs = dict(line.split("=") for line in lines)
    assert outputs == {"version": __version__, "registry": "ghcr.io/example"}
    for name in ("wheel", "chart"):
        done = run_step(name, checkout, REGISTRY=outputs["registry"])
        assert done.returncode == 0, done.stdout + done.stderr
    assert {path.name for path in (checkout / "dist").iterdir()} == {
        f"mmstitch-{__version__}{suffix}" for suffix in ("-py3-none-any.whl", ".tar.gz", ".tgz")
    }

    objects = chart.render(EVERYTHING | {"image": {}}, source=next(checkout.glob("dist/*.tgz")))
    ours = manifests.pods(objects).keys() - {"redis"}
    built = JOBS["images"]["strategy"]["matrix"]["include"]
    assert {manifests.container(objects, name)["image"] for name in ours} == {
        f"ghcr.io/example/{image['name']}:{__version__}" for image in built
    }
    assert {image["file"] for image in built} == {p.name for p in ROOT.glob("deploy/docker/*")}


def test_it_stops_at_a_tag_or_a_chart_of_another_version(checkout):
    done = run_step("names", checkout, tag="v99.0.0")
    assert (done.returncode, "The tag is v99.0.0" in done.stdout) == (1, True)
    about = checkout / "deploy/helm/mmstitch/Chart.yaml"
    about.write_text(about.read_text().replace("appVersion: ", "appVersion: 9"))
    done = run_step("names", checkout)
    assert (done.returncode, "appVersion" in done.stdout) == (1, True)
