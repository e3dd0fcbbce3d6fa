"""A stand-in for vLLM as a process of its own: cheap enough to load a gateway, and easy to stop.

A request steers it with fields that the gateway passes through:

- `max_tokens`: how many tokens it writes, each a letter.
- `prefill_seconds`, `token_seconds`: its wait before the first token, and between tokens.
- `resume_at`: after its first token, a stream waits for this Unix time.
- `echo_rows`: the first token's text is then JSON: this server's `port`, and in `means` the mean
  of each item's rows.

With a Redis, it reads embeddings from there as the connector does.
"""

import asyncio
import json
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import uvloop
from aiohttp import web

from mmstitch.cache.entry import CorruptEntryError
from mmstitch.cache.keys import Key
from mmstitch.cache.redis.tier import open_redis
from mmstitch.cache.tier import TierError
from mmstitch.settings import RedisSettings
from tests.support.processes import Process, free_ports
from tests.support.stand_in import decode_item, error

STEERING = {
    "max_tokens": 2,
    "prefill_seconds": 0,
    "token_seconds": 0,
    "resume_at": 0,
    "echo_rows": False,
}
LETTER = ord("a")
ROOT = Path(__file__).parents[2]


def start(model, redis_url="", port=None):
    """The process gains `port` and `url`."""
    port = port or free_ports()
    arguments = ("-m", "tests.support.bare_vllm", model, port, redis_url)
    process = Process(*arguments, program=sys.executable, PYTHONPATH=ROOT)
    process.port, process.url = port, f"http://127.0.0.1:{port}"
    return process


def choice(text, finish_reason=None):
    fields = {"index": 0, "logprobs": None, "finish_reason": finish_reason, "stop_reason": None}
    return fields | {"token_ids": [LETTER], "text": text, "routed_experts": None}


def event(choices, usage=None):
    body = {"request_id": "generate-tokens-0123456789abcdef", "choices": choices, "usage": usage}
    return f"data: {json.dumps(body)}\n\n".encode()


class BareVllm:
    def __init__(self, model, port, redis_url):
        self._port = port
        self._model = model
        self._redis = open_redis(RedisSettings(redis_url=redis_url or None))

    async def models(self, request):
        return web.json_response({"data": [{"id": self._model, "max_model_len": 2**20}]})

    async def render(self, request):
        body = await request.json()
        steering = {name: body.get(name, usual) for name, usual in STEERING.items()}
        return web.json_response(
            {
                "token_ids": body["kv_transfer_params"]["prompt_token_ids"],
                "sampling_params": steering,
                **{name: body.get(name) for name in ("model", "stream", "stream_options")},
            }
        )

    async def derender(self, request):
        body = await request.json()
        (given,) = (body.get("generate_chunk") or body["generate_response"])["choices"]
        said = {"role": "assistant", "content": "a" * len(given["token_ids"]), "tool_calls": []}
        if "generate_chunk" not in body:
            return web.json_response({"choices": [{"message": said}]})
        return web.json_response({"chunk": {"choices": [{"delta": said}]}, "stream_state": {}})

    async def generate(self, request):
        body = await request.json()
        if "output_mode" not in body:  # the gateway's handshake
            greeting = {"mmstitch": {"protocols": [1]}} if self._redis else None
            return web.json_response({"choices": [], "ec_transfer_params": greeting})
        steering = body["sampling_params"]
        try:
            first = await self._echo(body) if steering["echo_rows"] else "a"
        except (LookupError, TierError, CorruptEntryError):
            return web.json_response(error(500, "Internal server error"), status=500)
        count, prompt = steering["max_tokens"], len(body["token_ids"])
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": count,
            "total_tokens": prompt + count,
        }
        await asyncio.sleep(steering["prefill_seconds"])
        if not body["stream"]:
            await asyncio.sleep(steering["token_seconds"] * (count - 1))
            whole = choice(first + "a" * (count - 1), "length")
            return web.json_response({"choices": [whole], "usage": usage})

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        letter = event([choice("a")])
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write(event([choice(first)]))
            # Streams that resume together then go on out of step, as real ones do.
            offset = random.random() * steering["token_seconds"]
            await asyncio.sleep(steering["resume_at"] - time.time() + offset)
            for _ in range(count - 2):
                await asyncio.sleep(steering["token_seconds"])
                await response.write(letter)
            await response.write(event([choice("a", "length")]) + event([], usage))
            await response.write(b"data: [DONE]\n\n")
        return response

    async def _echo(self, body):
        return json.dumps({"port": self._port, "means": await self._means(body)})

    async def _means(self, body):
        features = body.get("features")
        if not features:
            return []
        if "ec_transfer_params" not in body:
            items = (decode_item(item)[0] for item in features["kwargs_data"]["image"])
            return [item["image_embeds"].mean(0).tolist() for item in items]
        means = []
        places = features["mm_placeholders"]["image"]
        for key, place in zip(features["mm_hashes"]["image"], places, strict=True):
            reference = body["ec_transfer_params"]["mmstitch"][key]
            entry = await self._redis.get(Key.parse(reference["key"]))
            if entry is None:
                raise LookupError(key)
            rows = np.frombuffer(entry.data, reference["dtype"]).reshape(reference["shape"])
            means.append(rows[reference["first_row"] :][: place["length"]].mean(0).tolist())
        return means


def main(model, port, redis_url):
    server = BareVllm(model, int(port), redis_url)
    app = web.Application(client_max_size=2**30)
    app.router.add_get("/v1/models", server.models)
    app.router.add_post("/v1/chat/completions/render", server.render)
    app.router.add_post("/v1/chat/completions/derender", server.derender)
    app.router.add_post("/inference/v1/generate", server.generate)
    web.run_app(
        app,
        host="127.0.0.1",
        port=int(port),
        backlog=2048,
        keepalive_timeout=5,
        shutdown_timeout=0.1,
        handler_cancellation=True,
        access_log=None,
        print=lambda _: print("listening", flush=True),
        loop=uvloop.new_event_loop(),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
