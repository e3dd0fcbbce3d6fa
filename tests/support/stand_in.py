"""A stand-in for vLLM on a real socket. It records what it is sent, and runs no model.

tests/vllm puts the same requests to the real server.
"""

import asyncio
import base64
import json
from contextlib import asynccontextmanager

import msgpack
import numpy as np
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from mmstitch.settings import ServerSettings
from mmstitch_gateway.frontends.http.server import serving_http
from tests.support.processes import free_ports


def error(status, message, param=None):
    return {"error": {"message": message, "type": "Error", "param": param, "code": status}}


def decode_item(text):
    """The tensors of an item by name, and how each is batched."""
    item = msgpack.unpackb(base64.b64decode(text, validate=True))
    tensors = {}
    for name, element in item.items():
        dtype, shape, values = element["data"]
        assert values.code == 3
        tensors[name] = np.frombuffer(values.data, dtype).reshape(shape)
    return tensors, {name: element["field"] for name, element in item.items()}


class StandIn:
    def __init__(self, model, connector=False, adapters=(), context=2048):
        self.port = free_ports()
        self.url = f"http://127.0.0.1:{self.port}"
        self.cards = [{"id": "served", "root": str(model), "max_model_len": context}]
        self.cards += [{"id": name, "parent": "served"} for name in adapters]
        self.connector = connector
        self.version = "0.32.0"
        self.fails_connector_probe = False
        self.protocols = [1]  # that the connector speaks
        self.rendered, self.generated, self.headers = [], [], []
        # An answer: texts, among which a whole output, an error or an Event to wait for may stand.
        self.answer = lambda request: ["An", " answer"]
        self.has_tool_parser = True
        self.usage_details = {}
        self.abandoned = 0
        self.stall = None  # an Event that the list of models waits for, as if the server hung
        self.parse_context = None  # from 0.33 on, render gives one, and generate then parses

    @asynccontextmanager
    async def running(self, **tls):
        routes = [
            Route("/v1/models", self._models),
            Route("/version", lambda _: JSONResponse({"version": self.version})),
            Route("/v1/chat/completions/render", self._render, methods=["POST"]),
            Route("/v1/completions/render", self._render_completion, methods=["POST"]),
            Route("/inference/v1/generate", self._generate, methods=["POST"]),
            Route("/v1/chat/completions/derender", self._derender, methods=["POST"]),
        ]
        settings = ServerSettings(port=self.port, drain_seconds=0, **tls)
        async with serving_http(Starlette(routes=routes), settings, asyncio.Event()):
            yield self

    async def _models(self, request):
        if self.stall:
            await self.stall.wait()
        return JSONResponse({"data": self.cards})

    async def _render(self, request):
        body = await request.json()
        if "kv_transfer_params" not in body:  # the gateway wants to compare prompts
            return JSONResponse(error(400, "This server has no chat template."), 400)
        ids = body.pop("kv_transfer_params")["prompt_token_ids"]
        return self._rendered(body, ids, lambda rendered: rendered)

    async def _render_completion(self, request):
        body = await request.json()
        return self._rendered(body, body["prompt"], lambda rendered: [rendered])

    def _rendered(self, body, ids, wrap):
        if ids != [0]:
            self.rendered.append(body)
        if body["model"] not in [card["id"] for card in self.cards]:
            return JSONResponse(error(404, "The model does not exist.", "model"), 404)
        if body.get("tools") and body.get("tool_choice") != "none" and not self.has_tool_parser:
            return JSONResponse(error(400, "It requires --tool-call-parser to be set"), 400)
        passed = {
            name: body.get(name) for name in ("model", "stream", "stream_options", "cache_salt")
        }
        passed["parse_context"] = self.parse_context
        return JSONResponse(
            wrap({"token_ids": ids, "features": None, "sampling_params": {}, **passed})
        )

    async def _generate(self, request):
        body = await request.json()
        if "output_mode" not in body:  # the gateway's handshake
            if self.fails_connector_probe and "ec_transfer_params" in body:
                return JSONResponse(error(500, "Internal"), 500)
            greeting = {"mmstitch": {"protocols": self.protocols}} if self.connector else None
            return JSONResponse({"choices": [], "ec_transfer_params": greeting})
        self.generated.append(body)
        self.headers.append(request.headers)
        answer, length = self.answer(body), len(body["token_ids"])
        usage = {"prompt_tokens": length, "completion_tokens": 2, "total_tokens": length + 2}
        usage |= self.usage_details
        if body["stream"]:
            return StreamingResponse(self._stream(answer, usage), media_type="text/event-stream")
        if isinstance(answer[0], asyncio.Event):
            await answer.pop(0).wait()
        if isinstance(answer[0], dict):
            return JSONResponse(answer[0], answer[0].get("error", {}).get("code", 200))
        return JSONResponse({"choices": [_choice("".join(answer), "stop")], "usage": usage})

    async def _derender(self, request):
        """Token 9 is a tool call, and any other is a letter. Like 0.32, it trims nothing."""
        body = await request.json()
        (choice,) = (body.get("generate_chunk") or body["generate_response"])["choices"]
        ids, state = choice["token_ids"], (body.get("stream_state") or 0)
        calls = [{"index": 0, "id": "0" * 32, "function": {"name": "f"}}] * ids.count(9)
        said = {"content": "".join(chr(i) for i in ids if i != 9), "tool_calls": calls}
        if "generate_chunk" not in body:
            return JSONResponse({"choices": [{"message": {"role": "assistant", **said}}]})
        chunk = {"choices": [{"delta": said | {"reasoning": None}}]}
        return JSONResponse({"chunk": chunk, "stream_state": state + 1})

    async def _stream(self, answer, usage):
        def event(body):
            return f"data: {json.dumps(body, ensure_ascii=False)}\n\n"

        self.abandoned += 1
        for step in answer:
            if isinstance(step, asyncio.Event):
                try:
                    await step.wait()
                finally:
                    step.set()
            else:
                yield event(step if isinstance(step, dict) else {"choices": [_choice(step, None)]})
        self.abandoned -= 1
        if not isinstance(answer[-1], dict):
            yield event({"choices": [_choice("", "stop")]})
        yield event({"choices": [], "usage": usage})
        yield "data: [DONE]\n\n"


def _choice(text, finish_reason):
    return {
        "index": 0,
        "text": text,
        "token_ids": [5] if text else [],
        "finish_reason": finish_reason,
        "stop_reason": None,
    }
