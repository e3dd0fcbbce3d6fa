"""Runs the examples in docs/api.md. A comment above each names a text that it must print."""

import re
import sys
from pathlib import Path

import pytest

from tests.support import needs
from tests.support.pictures import as_file, picture
from tests.support.processes import run

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
EXAMPLES = re.findall(r"<!-- tested: prints (.+?) -->\n```(\w+)\n(.+?)```", PAGE, re.DOTALL)


def test_every_program_on_the_page_is_tested():
    assert len(EXAMPLES) == len(re.findall("```(python|sh)", PAGE)) > 0


@pytest.mark.parametrize(("printed", "language", "code"), EXAMPLES, ids=[e[0] for e in EXAMPLES])
def test_an_example_runs(stack, tmp_path, printed, language, code):
    if "grpcurl" in code:
        needs.program("grpcurl")
    (tmp_path / "photo.jpg").write_bytes(as_file(picture(64, 48), "JPEG"))
    code = re.sub(r"(?<=127\.0\.0\.1:)800(\d)", lambda m: str(stack.port + int(m[1])), code)
    program, flag = (sys.executable, "-c") if language == "python" else ("bash", "-ec")
    result = run(flag, code, program=program, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert printed in result.stdout
