import gc
import os
from functools import cache

import pytest

from mmstitch.errors import SetupError
from mmstitch.media.workers import pool as media_workers
from mmstitch.models.checkpoint import Checkpoint
from tests.support import checkpoints, harmful, needs, processes
from tests.support.reference import Reference
from tests.support.services import Services
from tests.support.spies import TowerSpy, count_decodes
from tests.support.vllm import install_connector

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

for _name in [name for name in os.environ if name.startswith("MMSTITCH_")]:
    del os.environ[_name]


def pytest_collection_finish():
    """Keep what the imports made out of garbage collections, as a service does at its start.

    Otherwise a collection stops the services in this process for a second, which trips timeouts.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Builds a tiny checkpoint by its name in `checkpoints.BUILDERS`, once."""
    return cache(lambda name: checkpoints.BUILDERS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny(checkpoint):
    """An Idefics3 checkpoint with tiles of 32 pixels, at most 3 by 3, and 16 rows a tile."""
    return checkpoint("idefics3")


@pytest.fixture(scope="session")
def reference(tiny):
    return Reference(tiny)


@pytest.fixture(scope="session")
def smolvlm():
    try:
        Checkpoint.open(SMOLVLM).file("model.safetensors")
    except SetupError as error:
        needs.missing(str(error))
    return SMOLVLM


@pytest.fixture(scope="session")
def redis_program():
    return needs.program("redis-server", "valkey-server")


@pytest.fixture(scope="session")
def plugin(tmp_path_factory):
    return install_connector(tmp_path_factory.mktemp("plugin"))


@pytest.fixture
def redis_server(redis_program):
    with processes.RedisServer(redis_program) as server:
        yield server


@pytest.fixture(scope="session")
def stack(tiny):
    """One `mmstitch up` for the tests that only call it."""
    with processes.up(tiny) as process:
        yield process


@pytest.fixture
async def services():
    async with Services() as services:
        yield services


@pytest.fixture
def tower(monkeypatch):
    return TowerSpy(monkeypatch)


@pytest.fixture
def decodes(monkeypatch):
    return count_decodes(monkeypatch)


@pytest.fixture
def crashes(monkeypatch, tmp_path):
    """Makes new media workers crash on marked files. Returns a function that counts the crashes."""
    log = tmp_path / "crashes"
    log.touch()
    monkeypatch.setenv("CRASH_LOG", str(log))
    monkeypatch.setenv("PYTHONPATH", str(harmful.CRASHING), prepend=os.pathsep)
    media_workers.close_idle()
    yield lambda: len(log.read_text().splitlines())
    media_workers.close_idle()
