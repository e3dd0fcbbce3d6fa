"""The table of HTTP routes."""

from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp

import mmstitch
from mmstitch.errors import InvalidRequestError, UnavailableError
from mmstitch.runtime.admission import Admission
from mmstitch.runtime.call import REQUEST_ID_HEADER
from mmstitch.runtime.health import Health
from mmstitch_gateway.core.gateway import Gateway
from mmstitch_gateway.frontends.http.anthropic.endpoints import (
    CountTokensEndpoint,
    MessagesEndpoint,
)
from mmstitch_gateway.frontends.http.anthropic.template_traits import TemplateProbe
from mmstitch_gateway.frontends.http.endpoint import EndpointContext
from mmstitch_gateway.frontends.http.errors import anthropic_error, error_response
from mmstitch_gateway.frontends.http.middleware import AdmissionMiddleware, RouteKind
from mmstitch_gateway.frontends.http.openai.chat_requests import ChatEndpoint
from mmstitch_gateway.frontends.http.openai.completions.endpoint import CompletionsEndpoint
from mmstitch_gateway.frontends.http.openai.models import add_model_routes
from mmstitch_gateway.frontends.http.openai.responses.endpoints import (
    ResponsesEndpoint,
    add_stored_response_routes,
)
from mmstitch_gateway.frontends.http.tokens import DetokenizeEndpoint, TokenizeEndpoint

# Every other path needs a key and passes admission, whether or not a route has it.
_OPEN_PATHS = frozenset({"/health", "/healthz", "/metrics", "/ping", "/readyz"})
# By the start of the path. The first match counts.
_ROUTE_KINDS = {
    "/v1/chat/completions": RouteKind("ChatCompletions"),
    "/v1/completions": RouteKind("Completions"),
    "/v1/responses": RouteKind("Responses"),
    "/v1/messages/count_tokens": RouteKind("CountTokens", anthropic_error),
    "/v1/messages": RouteKind("Messages", anthropic_error),
    "/v1/models": RouteKind("Models"),
    "/tokenize": RouteKind("TokenizeHttp"),  # "Tokenize" is the gRPC method's
    "/detokenize": RouteKind("Detokenize"),
    "/version": RouteKind("Version"),
    "/load": RouteKind("Load"),
    "": RouteKind("Other"),
}


def _kind_of(path: str) -> RouteKind:
    return next(kind for prefix, kind in _ROUTE_KINDS.items() if path.startswith(prefix))


def create_app(
    gateway: Gateway,
    context: EndpointContext,
    admission: Admission,
    health: Health,
    allowed_origins: Sequence[str] = (),
) -> FastAPI:
    # Its own telemetry would export paths and exceptions' messages, and a span for each probe.
    app = FastAPI(
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(AdmissionMiddleware, admission, _OPEN_PATHS, _kind_of)
    if allowed_origins:
        # Added last, so it runs first: a browser's preflight has no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID_HEADER, "retry-after"],
        )
    template = TemplateProbe(gateway)
    endpoints: dict[str, ASGIApp] = {
        "/v1/chat/completions": ChatEndpoint(context),
        "/v1/completions": CompletionsEndpoint(context),
        "/v1/responses": ResponsesEndpoint(context),
        "/v1/messages": MessagesEndpoint(context, template),
        "/v1/messages/count_tokens": CountTokensEndpoint(context, template),
        "/tokenize": TokenizeEndpoint(context),
        "/detokenize": DetokenizeEndpoint(context),
    }
    for path, endpoint in endpoints.items():
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))
    add_stored_response_routes(app)
    add_model_routes(app, gateway)

    @app.get("/healthz")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz")
    async def readyz() -> Response:
        problem = health.unready()
        if problem:
            return error_response(UnavailableError(problem))
        return JSONResponse({"status": "ok"})

    @app.get("/health")
    @app.api_route("/ping", methods=["GET", "POST"])
    async def health_as_vllm() -> Response:
        """vLLM's own health checks, which have no body."""
        return Response(status_code=503 if health.unready() else 200)

    @app.get("/version")
    async def version() -> dict[str, str]:
        """Clients read `version` to learn what vLLM can do, so it is the engine's if we know it."""
        ours = mmstitch.__version__
        return {"version": gateway.engine_version or ours, "mmstitch": ours}

    @app.get("/load")
    async def load() -> dict[str, int]:
        return {"server_load": gateway.open_generations}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.url.path}: {error.detail}"
        shape = _kind_of(request.url.path).error_shape
        return error_response(InvalidRequestError(message), shape, error.status_code)

    return app
