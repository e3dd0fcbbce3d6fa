"""Admission control for gRPC and HTTP: a request's ID, API key, load limits, metrics and log."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager
from urllib.parse import unquote

from opentelemetry.trace import StatusCode

from mmstitch.errors import (
    DeadlineExceededError,
    MmstitchError,
    UnknownImageError,
    unforeseen_error,
)
from mmstitch.runtime.arrivals import Arrival, Arrivals
from mmstitch.runtime.budget import Budget, Reservation
from mmstitch.runtime.call import NAMESPACE_HEADER, REQUEST_ID_HEADER, Call, Caller, calling_as
from mmstitch.runtime.memory_guard import MemoryGuard
from mmstitch.runtime.saturation import Saturation
from mmstitch.runtime.telemetry import metrics
from mmstitch.runtime.telemetry.tracing import span
from mmstitch.settings import ServerSettings

logger = logging.getLogger(__name__)

Headers = Mapping[str, str]  # with names in lower case
Authenticate = Callable[[Headers], Caller]

_REQUEST_ID = re.compile(r"[!-~]{1,128}")
# Outcomes that do not mark a span as failed. An unknown hash is how a client learns to upload.
_NORMAL_OUTCOMES = ("ok", "cancelled", UnknownImageError.reason.lower())
_DEADLINE_MARGIN_SECONDS = 0.05  # a cancellation this close to the deadline was caused by it
_MIN_ARRIVALS = 256  # with fewer, a burst of honest requests would push each other out


def request_id(headers: Headers) -> str:
    """The caller's request ID, if it is safe in a header and a log line. Otherwise a new one."""
    given = headers.get(REQUEST_ID_HEADER, "")
    return given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex


def trust_namespace_header(headers: Headers) -> Caller:
    """The caller of a service behind the gateway. Its namespace decides only whose turn it is."""
    return Caller(unquote(headers.get(NAMESPACE_HEADER, "")))


class Admission:
    """A service's admission control: it authenticates, limits and records each request.

    gRPC has a limit on concurrent calls too, but it can stop limiting once it has refused one.
    """

    def __init__(
        self,
        component: str,
        settings: ServerSettings,
        authenticate: Authenticate = trust_namespace_header,
        saturation: Saturation | None = None,
    ) -> None:
        self.component = component
        self.authenticate = authenticate
        self._settings = settings
        self._saturation = saturation
        self._arrivals = Arrivals(
            capacity=max(settings.max_open_requests, _MIN_ARRIVALS),
            timeout_seconds=settings.transfer_timeout_seconds,
        )
        self._requests = Budget(settings.max_open_requests, "requests", "open_requests")
        self._bytes = Budget(
            settings.max_open_request_bytes,
            "bytes of requests",
            "open_request_bytes",
            reclaim=self._arrivals.drop_stalled,
        )
        self.memory_guard = MemoryGuard(self._arrivals, self._bytes)

    def open_requests(self) -> int:
        return self._requests.used

    @contextmanager
    def admit(self, method: str, call_id: str, headers: Headers) -> Iterator[Call]:
        """Admit one request, or refuse it. Enter this before reading the body.

        Any exception leaves it as an MmstitchError whose text is safe to show the caller.
        """
        with ExitStack() as held:
            call = Call(call_id)
            held.enter_context(calling_as(call))
            held.enter_context(self._recording(method, call, headers))
            call.caller = self.authenticate(headers)
            namespace = call.caller.namespace
            self._refuse_if_saturated(namespace)
            self._requests.require_room(1, namespace)
            call.slot = Reservation(self._requests, namespace)
            held.callback(call.slot.release)
            call.request_bytes = Reservation(self._bytes, namespace)
            held.callback(call.request_bytes.release)
            yield call

    @asynccontextmanager
    async def receiving(self, call: Call, *, is_opaque: bool = False) -> AsyncIterator[Arrival]:
        """Read a body or a message within the block. The request takes its slot only after that.

        An opaque one is gRPC's: its size is not known until all of it has come.
        """
        async with self._arrivals.receiving(call, is_opaque) as arrival:
            yield arrival
        if not call.slot.amount:
            call.slot.grow(1)

    async def send(self, write: Awaitable[None]) -> None:
        """Time out a gRPC write. A client that stops reading would pin its embeddings for ever."""
        seconds = self._settings.transfer_timeout_seconds
        try:
            async with asyncio.timeout(seconds):
                await write
        except TimeoutError:
            raise DeadlineExceededError(
                f"the reply lay unread for {seconds:g} seconds (--transfer-timeout-seconds)"
            ) from None

    def _refuse_if_saturated(self, namespace: str) -> None:
        """A namespace that has little part in the load is still served."""
        if not (self._saturation and self._saturation.is_saturated(self.open_requests())):
            return
        if self._requests.holds_average_or_more(namespace):
            raise self._saturation.refusal()

    @contextmanager
    def _recording(self, method: str, call: Call, headers: Headers) -> Iterator[None]:
        start = time.perf_counter()
        with span(method, headers) as current:
            try:
                yield
            except MmstitchError as error:
                call.outcome = error.reason.lower()
                raise
            except Exception:
                logger.exception("a request failed")
                call.outcome = MmstitchError.reason.lower()
                raise unforeseen_error() from None
            except asyncio.CancelledError:
                left = call.seconds_left
                is_late = left is not None and left < _DEADLINE_MARGIN_SECONDS
                call.outcome = DeadlineExceededError.reason.lower() if is_late else "cancelled"
                raise
            finally:
                current.set_attributes({"request.id": call.id, "mmstitch.outcome": call.outcome})
                if call.outcome not in _NORMAL_OUTCOMES:
                    current.set_status(StatusCode.ERROR)
                self._record(method, call, time.perf_counter() - start)

    def _record(self, method: str, call: Call, seconds: float) -> None:
        if call.outcome != "ok":
            self.memory_guard.note_failure(call.received_bytes)
        metrics.REQUESTS.labels(self.component, method, call.outcome).inc()
        if call.outcome == "ok":
            metrics.REQUEST_SECONDS.labels(self.component, method).observe(seconds)
            for stage, spent in call.stage_seconds.items():
                metrics.STAGE_SECONDS.labels(self.component, stage).observe(spent)
        if self._settings.log_requests:
            fields = {"method": method, "outcome": call.outcome, "ms": round(seconds * 1000, 1)}
            logger.info("%(method)s %(outcome)s in %(ms)s ms", fields, extra=fields)
