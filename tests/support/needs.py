"""What some tests need from outside. Without a program or model they skip, or in CI fail."""

import os
import shutil
from pathlib import Path

import pytest


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def third_party(relative):
    """A file that is not ours to ship. docs/development.md says where to put those."""
    default = Path(__file__).parents[3] / "shared"
    path = Path(os.environ.get("THIRD_PARTY_FILES", default), relative)
    if not path.exists():
        pytest.skip(f"the third-party file {relative} is absent; see docs/development.md")
    return path


def program(*names):
    for name in names:
        if path := shutil.which(name):
            return path
    return missing(f"{names[0]} is not installed; `scripts/ensure-tool {names[0]}` installs it")
