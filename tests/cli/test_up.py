import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from mmstitch import Client
from tests.support.checkpoints import altered
from tests.support.pictures import png
from tests.support.processes import MMSTITCH, Process, free_ports, run, up, wait_until


def children(process):
    return psutil.Process(process.pid).children(recursive=True)


def alive(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(runs, processes))


def errors(output):
    return [line for line in output.splitlines() if line.startswith("error")]


def test_ctrl_c_leaves_no_process_behind(tiny, redis_program):
    with up(tiny, "--backend", "none", OMP_NUM_THREADS=1) as process:
        started = children(process)
        assert len(started) == 4 + 3  # with the gateway's media worker, and the encoder's two
        assert "a Redis of its own" in process.output
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait() == 0
        assert alive(started) == []
        assert "Traceback" not in process.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_start_up_leaves_no_process_behind(tiny, redis_program, number):
    if number == signal.SIGKILL and not psutil.LINUX:
        pytest.skip("only Linux tells children that their parent was killed")
    with Process("up", "--model", tiny, "--port", free_ports(4)) as process:
        process.wait_for("TokenizerService listens")
        started = children(process)
        os.kill(process.pid, number)
        process.wait()
        wait_until(lambda: not alive(started), "the children to end")
        assert len(started) >= 4  # and any media workers that have started


def test_the_banner_names_a_store(tiny, tmp_path):
    flags = ("--backend", "none", "--store-live-traffic", "--store-url", tmp_path)
    with up(tiny, *flags, PATH=Path(MMSTITCH).parent) as process:
        assert "memory, then the store" in process.output


def test_a_child_that_dies_is_named_and_the_rest_stop(tiny):
    # With only the environment's own programs on the path, there is no redis-server.
    with up(tiny, "--backend", "none", PATH=Path(MMSTITCH).parent) as process:
        assert "memory only" in process.output
        with Client(process.gateway) as client:
            sources = [client.prepare("", [png(9, 9)]).images[0].cache for _ in range(2)]
        assert sources == ["miss", "memory"]
        started = children(process)
        next(child for child in started if "encoder" in child.cmdline()).kill()
        assert process.wait() == 1
        assert errors(process.output) == ["error: the encoder was killed by SIGKILL"]
        assert alive(started) == []


def test_a_child_that_cannot_start_gives_its_reason_once(tiny, tmp_path):
    folder = altered(tiny, tmp_path / "m", without=["tokenizer.json"])
    result = run("up", "--model", folder, "--port", free_ports(4), "--log-level", "warning")
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        f"error: the tokenizer stopped: the model {str(folder)!r} has no tokenizer.json, "
        "nor the files to build it from: vocab.json and merges.txt; or tokenizer.model; "
        "or tekken.json"
    ]


@pytest.mark.parametrize(
    ("command", "offset"), [(["up"], 0), (["up"], 3), (["serve", "tokenizer"], 0)]
)
def test_a_taken_port_is_one_line(tiny, command, offset):
    port = free_ports(4)
    with socket.create_server(("127.0.0.1", port + offset), reuse_port=True):
        result = run(*command, "--model", tiny, "--port", port)
    expected = f"error: cannot listen on 127.0.0.1:{port + offset}: address already in use\n"
    assert (result.returncode, result.stderr) == (1, expected)


@pytest.mark.skipif(not psutil.LINUX, reason="reads the process's memory maps")
def test_the_tokenizer_never_loads_torch(stack):
    def has_torch(name):
        (child,) = (child for child in children(stack) if name in child.cmdline())
        return any("libtorch" in region.path for region in child.memory_maps())

    assert (has_torch("tokenizer"), has_torch("encoder")) == (False, True)
