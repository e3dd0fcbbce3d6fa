"""Release 0.1, from this repository's history, run as subprocesses."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support.fleet import Processes
from tests.support.processes import run

COMMIT = "2d8a807"
ROOT = Path(__file__).parents[2]
SOURCE_FOLDERS = ("src", "tokenizer_svc", "encoder_svc", "gateway")

# Today's packages are installed under the same names. A process that found those instead would
# pass every test, so each process first checks where its packages are.
_LAUNCHER = """\
import sys
from importlib.util import find_spec
from pathlib import Path

for suffix in ("", "_cli", "_tokenizer", "_encoder", "_gateway"):
    origin = Path(find_spec(f"mmstitch{suffix}").origin)
    assert origin.is_relative_to(Path(__file__).parent), f"{origin} is not release 0.1's"

from mmstitch_cli.main import main

main()
"""


def unpack_release(folder):
    """Without its tests. A shallow clone lacks it, and the caller then skips."""
    command = ["git", "-C", ROOT, "archive", COMMIT, "--", ".", ":!tests"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks release 0.1, which is commit {COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


class Release:
    """Release 0.1's code, unpacked into `folder`, on today's third-party packages."""

    def __init__(self, folder):
        self.folder = unpack_release(folder)
        self.launcher = folder / "mmstitch-0.1"
        self.launcher.write_text(f"#!{sys.executable}\n{_LAUNCHER}")
        self.launcher.chmod(0o755)
        self.path = os.pathsep.join(str(folder / name) for name in SOURCE_FOLDERS)

    def command(self, *arguments, cwd=None):
        """Run its `mmstitch` command."""
        return run(*arguments, program=self.launcher, cwd=cwd, PYTHONPATH=self.path)

    def python(self, script, *arguments, cwd=None):
        """Run a script whose `import mmstitch` gives the release."""
        return run(script, *arguments, program=sys.executable, cwd=cwd, PYTHONPATH=self.path)

    def processes(self):
        """Starts its services."""
        return Processes(program=self.launcher, PYTHONPATH=self.path)
