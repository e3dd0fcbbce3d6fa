"""Probes and metrics on a port of their own: plain HTTP, on threads, outside every limit.

So they answer with TLS on, under overload, and while the event loop is busy.
"""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import MetricsHandler

Check = Callable[[], str | None]  # returns the problem, if there is one


_SHUTDOWN_POLL_SECONDS = 0.05


class _MonitorServer(ThreadingHTTPServer):
    def handle_error(self, *_: Any) -> None:
        """Log nothing for a probe that hangs up early."""


@contextmanager
def monitoring(listener: socket.socket, alive: Check, ready: Check) -> Iterator[None]:
    """Serve /healthz, /readyz and /metrics on a listening socket."""
    checks = {"/healthz": alive, "/readyz": ready}

    class _ProbeHandler(MetricsHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
            elif check := checks.get(path):
                problem = check()
                self.send_response(HTTPStatus.SERVICE_UNAVAILABLE if problem else HTTPStatus.OK)
                self.send_header("Content-Type", "text/plain; charset=utf-8")
                self.end_headers()
                self.wfile.write(f"{problem or 'ok'}\n".encode())
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

    address = listener.getsockname()[:2]
    with _MonitorServer(address, _ProbeHandler, bind_and_activate=False) as server:
        # http.server cannot be given a socket, so its own is replaced.
        server.socket.close()
        server.socket = listener
        thread = threading.Thread(
            target=server.serve_forever, args=[_SHUTDOWN_POLL_SECONDS], daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            server.shutdown()
