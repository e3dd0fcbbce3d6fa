"""Real vLLM servers, started by the command in VLLM_COMMAND."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from tests.support.pictures import data_url
from tests.support.processes import Process, free_ports

START_SECONDS = 900
CONNECTOR = {
    "ec_connector": "MmstitchConnector",
    "ec_connector_module_path": "mmstitch_vllm.connector",
    "ec_role": "ec_consumer",
}
NEAR_TIE = 1e-3  # in log-probability


def install_connector(folder, source=Path(__file__).parents[2]):
    """As docs/backends.md installs it, but into a folder for vLLM's PYTHONPATH."""
    return pip_install(folder, source, "redis", "hiredis", "xxhash")


def pip_install(folder, *packages):
    """Into a folder of their own, and without their dependencies."""
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*install, *packages], check=True)
    return folder


@contextmanager
def vllm_server(model, *flags, **variables):
    """The process gains `url` and `http`."""
    program, *arguments = shlex.split(os.environ["VLLM_COMMAND"])
    port = free_ports()
    defaults = ("--dtype", "float32", "--max-model-len", "auto")
    flags = ("--host", "127.0.0.1", "--port", port, *defaults, *flags)
    with Process(*arguments, model, *flags, program=program, **variables) as process:
        process.wait_for("Application startup complete", START_SECONDS)
        process.url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=process.url, timeout=START_SECONDS, trust_env=False) as http:
            process.http = http
            yield process


def with_connector(model, plugin, redis, *flags, pillow=True, variables=(), **processor):
    """Its own route resizes with Pillow, as we do: torchvision's pixels differ slightly."""
    config = ["--enable-scale-out", "--ec-transfer-config", json.dumps(CONNECTOR)]
    if pillow:
        config += ["--mm-processor-kwargs", json.dumps({"backend": "pil", **processor})]
    variables = {"PYTHONPATH": plugin, "MMSTITCH_REDIS_URL": redis.url, **dict(variables)}
    return vllm_server(model, *config, *flags, **variables)


def user(*parts):
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return {"role": "user", "content": content}


def joined(response):
    """A reply, with a stream's chunks put together as a client would."""
    assert response.status_code == 200, response.text
    if response.headers["content-type"].startswith("application/json"):
        return response.json()
    *events, done = [line[6:] for line in response.content.split(b"\n\n") if line]
    assert done == b"[DONE]"
    reply, choices = {}, {}
    for chunk in map(json.loads, events):
        assert "error" not in chunk, chunk
        for part in chunk.pop("choices"):
            choice = choices.setdefault(part["index"], {"message": {}})
            _add(choice["message"], part.pop("delta"))
            _add(choice, part)
        reply |= {name: value for name, value in chunk.items() if value is not None}
    return reply | {"choices": [choice for _, choice in sorted(choices.items())]}


def _add(total, delta):
    for name, value in delta.items():
        if name == "tool_calls":
            for call in value:
                calls = total.setdefault(name, [])
                calls += [{} for _ in range(len(calls), call["index"] + 1)]
                _add(calls[call["index"]], call)
        elif isinstance(value, dict):
            _add(total.setdefault(name, {}), value)
        elif isinstance(value, str | list) and name in total:
            total[name] += value
        elif value is not None:
            total[name] = value


def assert_same_answer(ours, theirs):
    """Both were asked for token IDs and log-probabilities. After a near-tie they may part."""
    assert ours["prompt_token_ids"] == theirs["prompt_token_ids"]
    for a, b in zip(ours["choices"], theirs["choices"], strict=True):
        steps = zip(a["logprobs"]["content"], b["logprobs"]["content"], strict=False)
        for index, (mine, other) in enumerate(steps):
            assert mine["logprob"] == pytest.approx(other["logprob"], abs=NEAR_TIE)
            assert len(mine["top_logprobs"]) == len(other["top_logprobs"])
            if a["token_ids"][index] != b["token_ids"][index]:
                first, second = (top["logprob"] for top in other["top_logprobs"][:2])
                assert first - second < NEAR_TIE
                pytest.skip(f"the answers part at a near-tie, after {index} tokens")
        assert len(a["logprobs"]["content"]) == len(b["logprobs"]["content"]) > 0
        assert said(a) == said(b)
    for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert ours["usage"][count] == theirs["usage"][count]


def said(choice):
    message = choice["message"]
    return {
        "role": message["role"],
        "content": message.get("content") or "",
        "reasoning": message.get("reasoning") or "",
        "calls": [call["function"] for call in message.get("tool_calls") or []],
        "token_ids": choice.get("token_ids"),
        "finish_reason": choice["finish_reason"],
        "stop_reason": choice.get("stop_reason"),
    }


class Both:
    """Puts one request to a gateway and to the chat route of the server behind it."""

    def __init__(self, gateway, server):
        self.gateway, self.server = gateway, server

    async def ours(self, body):
        return joined(await self.gateway.http.post("/v1/chat/completions", json=body))

    def theirs(self, body):
        return joined(self.server.http.post("/v1/chat/completions", json=body))

    async def agree(self, messages, stream=False, **fields):
        body = {"messages": messages, "temperature": 0, "max_tokens": 12, "logprobs": True}
        body |= {"top_logprobs": 2, "return_token_ids": True, **fields}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        ours = await self.ours({name: value for name, value in body.items() if value is not None})
        assert_same_answer(ours, self.theirs(body))
        return ours
