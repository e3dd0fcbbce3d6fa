"""The connector is installed with `--no-deps`, so it may import only what vLLM brings."""

import sys
from importlib.metadata import packages_distributions, requires

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.processes import run

INSTALLED_WITH_IT = {"redis", "hiredis", "xxhash"}
VLLM_HAS = {"numpy", "opentelemetry-api", "opentelemetry-sdk", "pydantic", "pydantic-settings"}
VLLM_HAS |= {"opentelemetry-exporter-otlp-proto-http", "psutil", "torch", "tqdm"}

# connector.py itself imports vLLM, and so runs only under `make test-vllm`.
PROGRAM = """
import sys
import mmstitch.cache.direct, mmstitch.cache.references
import mmstitch_vllm.handover, mmstitch_vllm.loads, mmstitch_vllm.reader
print(*{name.partition(".")[0] for name in sys.modules})
"""


def test_it_imports_none_of_our_other_dependencies():
    result = run("-c", PROGRAM, program=sys.executable)
    assert result.returncode == 0, result.stderr
    providers = packages_distributions()
    imported = {
        canonicalize_name(name)
        for module in result.stdout.split()
        for name in providers.get(module, ())
    }
    ours = {canonicalize_name(Requirement(text).name) for text in requires("mmstitch")}
    assert "redis" in imported
    assert imported & ours <= INSTALLED_WITH_IT | VLLM_HAS | {"mmstitch"}
