"""Admission for all routes but the health checks and /metrics, and their errors as replies."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmstitch.errors import MmstitchError
from mmstitch.runtime.admission import Admission, request_id
from mmstitch.runtime.call import REQUEST_ID_HEADER
from mmstitch_gateway.frontends.http.errors import ErrorShape, error_response, openai_error


@dataclass(frozen=True)
class RouteKind:
    """What is known of a request from its path alone."""

    method_label: str  # for metrics and logs. The path itself would be unbounded.
    error_shape: ErrorShape = openai_error


class AdmissionMiddleware:
    """ASGI middleware that authenticates and counts a request, and answers its errors."""

    def __init__(
        self,
        app: ASGIApp,
        admission: Admission,
        open_paths: Collection[str],
        kind_of: Callable[[str], RouteKind],
    ) -> None:
        self._app = app
        self._admission = admission
        self._open_paths = open_paths
        self._kind_of = kind_of

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].rstrip("/") in self._open_paths:
            await self._app(scope, receive, send)
            return
        kind = self._kind_of(scope["path"])
        headers = dict(Headers(scope=scope))
        call_id = request_id(headers)
        has_started = False

        async def send_with_id(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started = True
                id_header = (REQUEST_ID_HEADER.encode(), call_id.encode())
                message["headers"] = [*message["headers"], id_header]
            await send(message)

        try:
            with self._admission.admit(kind.method_label, call_id, headers):
                await self._app(scope, receive, send_with_id)
        except MmstitchError as error:
            if not has_started:  # else the endpoint has made it the stream's last event
                response = error_response(error, kind.error_shape)
                await response(scope, receive, send_with_id)
