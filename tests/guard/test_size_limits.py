"""`make bench-limits` times the same refusals."""

import sys

import psutil
import pytest

from tests.support import oversize
from tests.support.processes import up

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs prlimit")


@pytest.fixture(scope="module")
def frontends(tiny):
    with up(tiny) as stack, oversize.frontends(stack) as frontends:
        for build, send in frontends.items():
            assert send(build([oversize.SMALL])) is None
        for child in psutil.Process(stack.pid).children():
            oversize.cap_memory(child)
        yield frontends


@pytest.mark.parametrize("frontend", [oversize.over_http, oversize.over_grpc], ids=["http", "grpc"])
@pytest.mark.parametrize("case", oversize.CASES)
def test_it_is_refused_by_name_under_a_memory_cap_and_the_next_is_served(frontends, frontend, case):
    named, build = oversize.CASES[case]
    assert named in frontends[frontend](build(frontend))
    assert frontends[frontend](frontend([oversize.SMALL])) is None
