"""What some tests need from outside. Without it they skip; in CI they fail."""

import os
import shutil

import pytest


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(*names):
    for name in names:
        if path := shutil.which(name):
            return path
    return missing(f"{names[0]} is not installed; `scripts/ensure-tool {names[0]}` installs it")
