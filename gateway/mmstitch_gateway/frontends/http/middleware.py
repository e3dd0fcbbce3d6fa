"""Admission for all routes but the health checks and /metrics, and their errors as replies."""

from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmstitch.errors import MmstitchError
from mmstitch.runtime.admission import Admission, request_id
from mmstitch.runtime.call import REQUEST_ID_HEADER
from mmstitch_gateway.frontends.http.errors import error_body, error_response
from mmstitch_gateway.frontends.http.openai.chat_replies import END_OF_STREAM, server_sent_event


class AdmissionMiddleware:
    """ASGI middleware that authenticates and counts a request, and answers its errors."""

    def __init__(
        self, app: ASGIApp, admission: Admission, method_labels: Mapping[str, str]
    ) -> None:
        self._app = app
        self._admission = admission
        self._method_labels = method_labels
        self._admitted_paths = ("/v1", *method_labels)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(self._admitted_paths):
            await self._app(scope, receive, send)
            return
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
            with self._admission.admit(self._method_label(scope["path"]), call_id, headers):
                await self._app(scope, receive, send_with_id)
        except MmstitchError as error:
            if has_started:  # the status has been sent, so the error is the stream's last event
                events = server_sent_event(error_body(error)) + END_OF_STREAM
                await send({"type": "http.response.body", "body": events})
            else:
                response = error_response(error)
                await response(scope, receive, send_with_id)

    def _method_label(self, path: str) -> str:
        for prefix, label in self._method_labels.items():
            if path.startswith(prefix):
                return label
        return "Other"
