"""The HTTP routes."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from mmstitch.errors import InvalidRequestError, MmstitchError, UnavailableError
from mmstitch.results import Answer
from mmstitch_gateway.gateway import Gateway
from mmstitch_gateway.openai.errors import BodyTooLargeError, error_response
from mmstitch_gateway.openai.replies import completion_body
from mmstitch_gateway.openai.requests import parse_completion
from mmstitch_gateway.readiness import Readiness


def create_app(gateway: Gateway, readiness: Readiness) -> FastAPI:
    app = FastAPI(openapi_url=None)
    name, started = gateway.info.name, int(time.time())

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await _read_body(request, gateway.settings.max_request_bytes)
        completion = await asyncio.to_thread(parse_completion, body)
        events = gateway.generate(completion.chat, completion.images, completion.sampling)
        answer = Answer.join([event async for event in events])
        return JSONResponse(completion_body(name, answer))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": name, "object": "model", "created": started, "owned_by": "mmstitch"}
        return {"object": "list", "data": [model | {"max_model_len": gateway.info.context_length}]}

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def readyz() -> dict[str, str]:
        if readiness.problem:
            raise UnavailableError(readiness.problem)
        return {"status": "ok"}

    @app.exception_handler(MmstitchError)
    async def ours(request: Request, error: MmstitchError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.url.path}: {error.detail}"
        return error_response(InvalidRequestError(message), error.status_code)

    @app.exception_handler(Exception)
    async def unforeseen(request: Request, error: Exception) -> Response:
        return error_response(MmstitchError("internal error; see the log"))

    return app


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = f"the request is over the limit of {limit} bytes (--max-request-bytes)"
    if int(request.headers.get("content-length", 0)) > limit:
        raise BodyTooLargeError(too_large)
    chunks, length = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        length += len(chunk)
        if length > limit:
            raise BodyTooLargeError(too_large)
    return b"".join(chunks)
