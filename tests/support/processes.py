"""Real processes on loopback: Redis, and the mmstitch command."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import redis

from mmstitch.settings import RedisSettings

MMSTITCH = str(Path(sys.executable).with_name("mmstitch"))
PATIENCE_SECONDS = 180
_handed_out = set()


def free_ports(count=1):
    """The first of `count` free ports in a row, below those that the kernel gives to clients."""
    while True:
        # A range for each pytest worker: a port is free for a while before its server binds it.
        start = 10000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 4 * 5000
        first = random.SystemRandom().randrange(start, start + 4990)
        ports = range(first, first + count)
        if not _handed_out.isdisjoint(ports):
            continue
        try:
            with ExitStack() as held:
                for port in ports:
                    held.enter_context(socket.create_server(("127.0.0.1", port)))
        except OSError:
            continue
        _handed_out.update(ports)
        return first


def wait_until(condition, what, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def environment(**variables):
    clean = {k: v for k, v in os.environ.items() if not k.startswith("MMSTITCH_")}
    return clean | {name: str(value) for name, value in variables.items()}


def run(*arguments, program=MMSTITCH, cwd=None, stdin="", **variables):
    return subprocess.run(
        [program, *map(str, arguments)],
        env=environment(**variables),
        cwd=cwd,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )


class Process:
    """A process in a group of its own, as a shell would start it, with its output in a file."""

    def __init__(self, *arguments, program=MMSTITCH, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                [program, *map(str, arguments)],
                env=environment(**variables),
                cwd=self._folder.name,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._folder.cleanup()

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text, seconds=PATIENCE_SECONDS):
        def printed():
            running = self.popen.poll() is None
            assert running or text in self.output, f"it ended early:\n{self.output}"
            return text in self.output

        wait_until(printed, repr(text), seconds)
        return self

    def wait(self):
        return self.popen.wait(PATIENCE_SECONDS)

    def stop(self):
        self.popen.send_signal(signal.SIGCONT)
        self.popen.terminate()
        return self.wait()


def tree_megabytes(process):
    """The resident memory of a process and all that it started. What they share counts twice."""
    parent, total = psutil.Process(process.pid), 0
    for member in (parent, *parent.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += member.memory_info().rss
    return total / 1e6


class RedisServer:
    def __init__(self, program, *flags, port=None, password=None):
        self.port = port or free_ports()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.settings = RedisSettings(redis_url=self.url, redis_timeout_seconds=PATIENCE_SECONDS)
        self.client = redis.Redis("127.0.0.1", self.port, password=password, protocol=2)
        secret = ("--requirepass", password, "--masterauth", password) if password else ()
        self._program, self._flags = program, (*flags, *secret)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.__exit__()

    def restart(self):
        self.process.__exit__()
        self.start()

    def start(self):
        flags = ("--port", self.port, "--bind", "127.0.0.1", "--save", "", *self._flags)
        self.process = Process(*flags, program=self._program).wait_for("Ready to accept")


@contextmanager
def up(model, *flags, program=MMSTITCH, **variables):
    """`mmstitch up`, ready. The process gains `port`, `gateway` and `base_url`."""
    port = free_ports(4)
    arguments = ("up", "--model", model, "--port", port, "--dtype", "float32", *flags)
    with Process(*arguments, program=program, **variables) as process:
        process.port, process.gateway = port, f"127.0.0.1:{port + 1}"
        process.base_url = f"http://127.0.0.1:{port}/v1"
        yield process.wait_for("mmstitch is ready")
