"""Runs the examples in docs/api.md. A comment above each names a text that it must print."""

import re
import sys
from pathlib import Path

from tests.support import needs
from tests.support.pictures import as_file, picture
from tests.support.processes import run

PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
EXAMPLES = re.findall(r"<!-- tested: prints (.+?) -->\n```(\w+)\n(.+?)```", PAGE, re.DOTALL)


def test_every_program_on_the_page_is_tested():
    assert len(EXAMPLES) == len(re.findall("```(python|sh)", PAGE)) > 0


def test_the_examples_run_in_order(stack, tmp_path):
    needs.program("grpcurl")
    (tmp_path / "photo.jpg").write_bytes(as_file(picture(64, 48), "JPEG"))
    for printed, language, code in EXAMPLES:
        code = re.sub(r"(?<=127\.0\.0\.1:)800(\d)", lambda m: str(stack.port + int(m[1])), code)
        program, flag = (sys.executable, "-c") if language == "python" else ("bash", "-ec")
        result = run(flag, code, program=program, cwd=tmp_path)
        assert (result.returncode, printed in result.stdout) == (0, True), (code, result.stderr)
