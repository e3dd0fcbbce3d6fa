"""The HTTP port's connections: how they are accepted, and what an idle one may hold."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 75  # longer than the idle time of common load balancers, so that they close first
_ACCEPTS_PER_TURN = 64
_TLS_HANDSHAKE_SECONDS = 10
_ACCEPT_RETRY_SECONDS = 0.1


class Connections:
    """Accepts connections, up to a limit. At the limit, the one that is idle longest is closed.

    The event loop's own server accepts one connection a turn. On a busy gateway, whose turns are
    long, a caller would then wait many seconds even to be refused.
    """

    def __init__(
        self,
        listener: socket.socket,
        make_protocol: Callable[[], "HttpProtocol"],
        tls: ssl.SSLContext | None,
        limit: int,
    ) -> None:
        self._listener = listener
        self._make_protocol = make_protocol
        self._tls = tls
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._open: set[HttpProtocol] = set()
        # Those that have no request, or whose client does not read. Oldest first.
        self._idle: dict[HttpProtocol, asyncio.TimerHandle] = {}
        self._handshakes: dict[HttpProtocol, asyncio.Task[None]] = {}

    def start(self) -> None:
        if self._listener.fileno() >= 0:  # it may have been stopped during a pause
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def stop(self) -> None:
        """Take no more connections. Those that are open go on."""
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for protocol in list(self._handshakes):
            self._close(protocol)

    def mark_idle(self, protocol: "HttpProtocol", seconds: float = IDLE_SECONDS) -> None:
        """It is closed after `seconds`, or sooner if a newcomer needs its place."""
        self._cancel_idle_timer(protocol)
        if protocol in self._open:
            self._idle[protocol] = self._loop.call_later(seconds, self._close, protocol)

    def mark_busy(self, protocol: "HttpProtocol") -> None:
        self._cancel_idle_timer(protocol)

    def forget(self, protocol: "HttpProtocol") -> None:
        self._cancel_idle_timer(protocol)
        self._open.discard(protocol)

    def _cancel_idle_timer(self, protocol: "HttpProtocol") -> None:
        if timer := self._idle.pop(protocol, None):
            timer.cancel()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                sock, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # the process has no descriptor left
                self._close_longest_idle()
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(_ACCEPT_RETRY_SECONDS, self.start)
                return
            if len(self._open) >= self._limit and not self._close_longest_idle():
                sock.close()
                continue
            protocol = self._make_protocol()
            self._open.add(protocol)
            self.mark_idle(protocol)
            handshake = self._loop.create_task(self._connect(protocol, sock))
            self._handshakes[protocol] = handshake

    async def _connect(self, protocol: "HttpProtocol", sock: socket.socket) -> None:
        try:
            with suppress(OSError):  # the caller has left, or speaks no TLS
                await self._loop.connect_accepted_socket(
                    lambda: protocol,
                    sock,
                    ssl=self._tls,
                    ssl_handshake_timeout=_TLS_HANDSHAKE_SECONDS if self._tls else None,
                )
        finally:
            self._handshakes.pop(protocol, None)
            if protocol.transport is None:
                self.forget(protocol)

    def _close_longest_idle(self) -> bool:
        """Returns whether there was an idle connection to close."""
        if not self._idle:
            return False
        self._close(next(iter(self._idle)))
        return True

    def _close(self, protocol: "HttpProtocol") -> None:
        self.forget(protocol)
        if handshake := self._handshakes.pop(protocol, None):
            handshake.cancel()
        elif protocol.transport is not None:
            protocol.transport.abort()


class HttpProtocol(H11Protocol):
    """uvicorn's protocol, which also tells `Connections` when it is idle.

    It is h11's and not httptools', which takes headers of any size, and loses the body of a request
    that offers an upgrade to HTTP/2, as Java's client does.
    """

    def __init__(
        self, connections: Connections, server: uvicorn.Server, unread_seconds: float
    ) -> None:
        """`unread_seconds` is how long a client may leave its reply unread."""
        super().__init__(server.config, server.server_state, app_state={})
        self._owner = connections
        self._unread_seconds = unread_seconds

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.forget(self)
        super().connection_lost(exc)

    def handle_events(self) -> None:
        super().handle_events()
        if self._has_request() and not self.flow.write_paused:
            self._owner.mark_busy(self)

    def on_response_complete(self) -> None:
        if not self.flow.write_paused:
            self._owner.mark_idle(self)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._owner.mark_idle(self, self._unread_seconds)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._has_request():
            self._owner.mark_busy(self)
        else:
            self._owner.mark_idle(self)

    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete
