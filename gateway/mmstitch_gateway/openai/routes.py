"""The HTTP routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.routing import Route

from mmstitch.errors import (
    InvalidRequestError,
    UnavailableError,
    UnknownModelError,
)
from mmstitch.runtime.admission import Admission
from mmstitch.runtime.health import Health
from mmstitch_gateway.gateway import Gateway
from mmstitch_gateway.openai.completions import Completions
from mmstitch_gateway.openai.errors import error_response
from mmstitch_gateway.openai.guard import Guard


def create_app(
    gateway: Gateway, completions: Completions, admission: Admission, health: Health
) -> FastAPI:
    # Its own telemetry would export paths and exceptions' messages, and a span for each probe.
    app = FastAPI(
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(Guard, admission)
    created = int(time.time())

    def card(name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "mmstitch",
            "max_model_len": gateway.info.context_length,
        }

    app.router.routes.append(Route("/v1/chat/completions", completions, methods=["POST"]))

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        names = [gateway.info.name, *(gateway.other_names or ())]
        return {"object": "list", "data": list(map(card, names))}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        if (others := gateway.other_names) is None or name == gateway.info.name:
            return card(gateway.info.name)
        if name not in others:
            raise UnknownModelError(f"there is no model {name[:200]!r}")
        return card(name)

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def readyz() -> Response:
        if problem := health.unready():
            return error_response(UnavailableError(problem))
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.url.path}: {error.detail}"
        return error_response(InvalidRequestError(message), error.status_code)

    return app
