"""A program that was written against a release keeps working. `buf breaking` holds the protos."""

import re
from pathlib import Path

from tests.support import interface

RELEASED = Path(__file__).parents[1] / "data" / "released" / "names.txt"


def test_every_released_command_flag_variable_route_and_python_name_is_still_there():
    current = interface.names()

    def is_kept(name):
        more = r"=?(, \*?\w+=|(?<=\()\*?\w+=)*" if "(" in name else ""  # optional parameters
        return any(re.fullmatch(re.escape(name) + more, other) for other in current)

    assert [name for name in RELEASED.read_text().splitlines() if not is_kept(name)] == []
