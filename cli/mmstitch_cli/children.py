"""ChildProcess processes that do not outlive their parent, and whose error message is kept."""

import asyncio
import ctypes
import os
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

ERROR_PREFIX = "error: "  # of the one line with which a command fails
_PR_SET_PDEATHSIG = 1
_MAX_LINE_BYTES = 2**24


class ChildProcess:
    """A running program. Its output goes to our standard error, under its name."""

    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self.name = name
        self._process = process
        self._error: str | None = None
        # Its result is one line on why the process is gone.
        self.ended = asyncio.create_task(self._follow())

    @classmethod
    async def start(
        cls, name: str, command: Sequence[str], environment: Mapping[str, str] | None = None
    ) -> "ChildProcess":
        prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
        process = await asyncio.create_subprocess_exec(
            *command,
            env=os.environ | dict(environment or {}),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            limit=_MAX_LINE_BYTES,
            # Ctrl-C then reaches the parent alone, which stops its children in order.
            start_new_session=True,
            # If the parent is killed outright, Linux tells the child.
            preexec_fn=prctl and (lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)),
        )
        return cls(name, process)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            self._process.kill()

    async def stop(self, patience_seconds: float) -> None:
        with suppress(ProcessLookupError):
            self._process.terminate()
        await asyncio.wait([self.ended], timeout=patience_seconds)
        self.kill()
        await self.ended

    async def _follow(self) -> str:
        assert self._process.stdout
        async for raw in self._process.stdout:
            line = raw.decode(errors="replace").rstrip()
            if line.startswith(ERROR_PREFIX):
                self._error = line.removeprefix(ERROR_PREFIX)
            elif line:
                with suppress(OSError):  # the terminal has gone
                    print(f"[{self.name}] {line}", file=sys.stderr, flush=True)
        status = await self._process.wait()
        if status < 0:
            return f"the {self.name} was killed by {signal.Signals(-status).name}"
        return f"the {self.name} stopped: {self._error or f'exit status {status}'}"
