"""The source of release 0.1, from this repository's history."""

import io
import subprocess
import tarfile
from pathlib import Path

import pytest

COMMIT = "2d8a807"
ROOT = Path(__file__).parents[2]


def unpack_release(folder):
    """Without its tests. A shallow clone lacks it, and the caller then skips."""
    command = ["git", "-C", ROOT, "archive", COMMIT, "--", ".", ":!tests"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks release 0.1, which is commit {COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder
