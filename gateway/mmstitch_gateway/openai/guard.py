"""Admission for the routes under /v1, and their errors as replies."""

import json

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmstitch.errors import MmstitchError
from mmstitch.runtime.admission import Admission, StalledError, request_id
from mmstitch.runtime.call import REQUEST_ID_HEADER
from mmstitch_gateway.openai.errors import error_body, error_response

# Names for metrics. A path is the caller's text, and has no bound.
_METHODS = {"/v1/chat/completions": "ChatCompletions", "/v1/models": "Models"}


class Guard:
    def __init__(self, app: ASGIApp, admission: Admission) -> None:
        self._app, self._admission = app, admission

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/v1"):
            await self._app(scope, receive, send)
            return
        headers = dict(Headers(scope=scope))
        name, has_begun = request_id(headers), False
        method = next((m for p, m in _METHODS.items() if scope["path"].startswith(p)), "Other")

        async def send_with_id(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                own = (REQUEST_ID_HEADER.encode(), name.encode())
                message["headers"] = [*message["headers"], own]
            await self._admission.send(send(message))

        try:
            with self._admission.admit(method, name, headers):
                await self._app(scope, receive, send_with_id)
        except StalledError:
            return  # the server then closes the connection
        except MmstitchError as error:
            if not has_begun:
                await error_response(error)(scope, receive, send_with_id)
                return
            events = f"data: {json.dumps(error_body(error))}\n\ndata: [DONE]\n\n"
            await send({"type": "http.response.body", "body": events.encode()})
