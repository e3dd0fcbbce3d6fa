"""GET /v1/models: the model, and the other names that a request may give."""

import time

from fastapi import FastAPI

from mmstitch_gateway.core.gateway import Gateway
from mmstitch_gateway.frontends.http.served_model import resolve_model_name
from mmstitch_gateway.json_object import JsonObject


def add_model_routes(app: FastAPI, gateway: Gateway) -> None:
    created = int(time.time())

    def card(name: str) -> JsonObject:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "mmstitch",
            "max_model_len": gateway.info.context_length,
        }

    @app.get("/v1/models")
    async def models() -> JsonObject:
        names = [gateway.info.name, *gateway.other_model_names]
        return {"object": "list", "data": [card(name) for name in names]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> JsonObject:
        return card(resolve_model_name(gateway, name))
