"""A client that has none of our files, and gRPC's default message limits."""

import asyncio
import base64
import json
import subprocess

import numpy as np
import pytest

from tests.support import checkpoints, needs
from tests.support.pictures import png, sha256
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error

IMAGE = png(90, 40, seed=310)
PROMPT = {"chat": {"messages": [{"role": "user", "parts": [{"image_index": 0}, {"text": "Hi"}]}]}}


@pytest.fixture(scope="module")
def grpcurl():
    program = needs.program("grpcurl")

    def call(port, target, request=None):
        data = [] if request is None else ["-d", "@"]
        command = [program, "-plaintext", *data, f"127.0.0.1:{port}", *target.split()]
        return subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)

    return call


def messages(result):
    assert result.returncode == 0, result.stderr
    return json.loads("[" + result.stdout.replace("\n}\n{", "},{") + "]")


def inline(data):
    return {"data": base64.b64encode(data).decode()}


def rows_of(events):
    (header,) = (event["header"] for event in events if "header" in event)
    data = b"".join(base64.b64decode(e["chunk"]["data"]) for e in events if "chunk" in e)
    return np.frombuffer(data, "<f4").reshape(header["shape"])


@pytest.mark.parametrize(("offset", "name"), [(1, "Gateway"), (2, "Tokenizer"), (3, "Encoder")])
def test_each_service_is_listed_described_and_healthy(grpcurl, stack, offset, name):
    port, service = stack.port + offset, f"mmstitch.v1.{name}Service"
    assert service in grpcurl(port, "list").stdout.split()
    assert "rpc GetInfo" in grpcurl(port, f"describe {service}").stdout
    assert messages(grpcurl(port, f"{service}/GetInfo", {}))[0]["model"]["family"] == "idefics3"
    for checked in ("", service):
        health = grpcurl(port, "grpc.health.v1.Health/Check", {"service": checked})
        assert messages(health) == [{"status": "SERVING"}]


def test_each_method_answers(grpcurl, stack, reference):
    def call(offset, method, request):
        return messages(grpcurl(stack.port + offset, f"mmstitch.v1.{method}", request))

    request = {"prompt": PROMPT, "images": [inline(IMAGE)]}
    for offset, service in [(1, "GatewayService"), (2, "TokenizerService")]:
        (reply,) = call(offset, f"{service}/Tokenize", request)
        assert reply["prompt"]["token_ids"] == reference.token_ids("Hi", [IMAGE])
    for events in (
        call(3, "EncoderService/Encode", {"image": inline(IMAGE)}),
        call(1, "GatewayService/Prepare", request),
    ):
        assert relative_error(rows_of(events), reference.embedding(IMAGE)) < FLOAT32_PARITY
    *deltas, _ = call(1, "GatewayService/Generate", request | {"sampling": {"max_tokens": 5}})
    generated = [token for event in deltas for token in event["delta"].get("token_ids", [])]
    assert generated == reference.greedy("Hi", [IMAGE], 5)[0]


@pytest.mark.parametrize(
    ("offset", "warm", "lookup", "evict", "stats"),
    [
        (
            1,
            "GatewayService/Warm",
            "GatewayService/LookupCache",
            "GatewayService/EvictCache",
            "GatewayService/GetCacheStats",
        ),
        (
            3,
            "EncoderService/Warm",
            "EncoderService/Lookup",
            "EncoderService/Evict",
            "EncoderService/GetStats",
        ),
    ],
)
@pytest.mark.usefixtures("redis_program")
def test_each_cache_method_answers(grpcurl, stack, offset, warm, lookup, evict, stats):
    def call(method, request):
        return messages(grpcurl(stack.port + offset, f"mmstitch.v1.{method}", request))[0]

    image = png(90, 40, seed=310 + offset)
    assert call(warm, {"image": inline(image)})["report"]["cache"] == "CACHE_RESULT_MISS"
    assert call(lookup, {"images": [{"sha256": sha256(image)}]})["images"][0]["in_redis"]
    assert call(evict, {"sha256": [sha256(image)]})["removed_sha256"] == [sha256(image)]
    assert "used_bytes" in json.dumps(call(stats, {}))


def test_an_error_shows_its_reason_and_the_missing_hash(grpcurl, stack):
    request = {"image": {"sha256": "0" * 64}}
    printed = grpcurl(stack.port + 3, "mmstitch.v1.EncoderService/Encode", request).stderr
    for expected in ("NotFound", '"reason": "UNKNOWN_IMAGE"', f'"sha256": "{"0" * 64}"'):
        assert expected in printed


async def test_an_image_and_an_embedding_over_four_mebibytes_pass(grpcurl, services, tmp_path):
    wide = checkpoints.idefics3(tmp_path, text_width=2048, longest_edge=224)
    gateway = await services.gateway(wide, backend="none")
    image = png(1500, 1400)
    request = {"prompt": PROMPT, "images": [inline(image)]}
    method = "mmstitch.v1.GatewayService/Prepare"
    rows = rows_of(messages(await asyncio.to_thread(grpcurl, gateway.port, method, request)))
    assert min(len(image), rows.nbytes) > 4 * 2**20
    assert relative_error(rows, Reference(wide).embedding(image)) < FLOAT32_PARITY
