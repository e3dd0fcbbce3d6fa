"""Two tokenizers, two encoders, Redis and a gateway, as processes, as an operator sees them."""

import itertools
import json
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from mmstitch import Client, Sampling
from tests.support.fleet import Processes
from tests.support.pictures import data_url, png
from tests.support.processes import PATIENCE_SECONDS, RedisServer, free_ports, wait_until
from tests.support.vllm import user

ROOT = Path(__file__).parents[2]
KEY, PASSWORD, PROMPT = "the-api-key", "the-password", "the-private-prompt"


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.bodies.append(body)
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def fleet(tiny, redis_program):
    collector = ThreadingHTTPServer(("127.0.0.1", free_ports()), Collector)
    collector.bodies = []
    threading.Thread(target=collector.serve_forever, daemon=True).start()
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": 200,
        "MMSTITCH_LOG_FORMAT": "json",
        "MMSTITCH_LOG_LEVEL": "debug",
        "MMSTITCH_REDIS_PASSWORD": PASSWORD,
        "MMSTITCH_API_KEYS": f"team:{KEY}",
    }
    with RedisServer(redis_program, password=PASSWORD) as redis, Processes(**variables) as group:
        tokenizers = [group.serve("tokenizer", tiny) for _ in range(2)]
        encoders = [group.encoder(tiny, redis) for _ in range(2)]
        gateway = group.gateway(tiny, tokenizers, encoders, "--backend", "local")
        everyone = [gateway, *tokenizers, *encoders]
        for process in everyone:
            process.ready()
        http = httpx.Client(
            base_url=f"http://127.0.0.1:{gateway.port}",
            headers={"Authorization": f"Bearer {KEY}"},
            timeout=PATIENCE_SECONDS,
            trust_env=False,
        )

        def post(*parts, headers=None, **fields):
            body = {"messages": [user(*parts)], "max_tokens": 2, **fields}
            return http.post("/v1/chat/completions", json=body, headers=headers)

        with http:
            yield SimpleNamespace(**locals())
    collector.shutdown()


def lines(process):
    return list(map(json.loads, process.output.splitlines()))


def test_one_request_id_and_one_trace_run_through_the_three(fleet):
    trace = "0af7651916cd43dd8448eb211c80319c"
    headers = {"X-Request-Id": "mine-1", "traceparent": f"00-{trace}-b7ad6b7169203331-01"}
    assert fleet.post(png(90, 40), "What?", headers=headers).headers["x-request-id"] == "mine-1"

    def spans():
        found = {
            span.span_id: ({a.key: a.value for a in group.resource.attributes}, span)
            for body in fleet.collector.bodies
            for group in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in group.scope_spans
            for span in scope.spans
            if span.trace_id.hex() == trace
        }
        names = {(r["service.name"].string_value, span.name) for r, span in found.values()}
        wanted = {"gateway": "ChatCompletions", "tokenizer": "Tokenize", "encoder": "tower"}
        orphans = [span.name for _, span in found.values() if span.parent_span_id not in found]
        return {(f"mmstitch-{k}", v) for k, v in wanted.items()} <= names and len(orphans) == 1

    wait_until(spans, "one tree of spans", 30)
    ours = [line for p in fleet.everyone for line in lines(p) if line.get("request_id") == "mine-1"]
    assert {(line["component"], line["trace_id"]) for line in ours} == {
        (component, trace) for component in ("gateway", "tokenizer", "encoder")
    }
    unfit = fleet.post("What?", headers={"X-Request-Id": "two words"}).headers["x-request-id"]
    assert re.fullmatch("[0-9a-f]{32}", unfit)


def test_no_key_prompt_or_image_is_in_a_log_a_span_or_a_metric(fleet):
    image = png(50, 40, seed=7)
    assert fleet.post(image, PROMPT).status_code == 200
    assert fleet.post(image[:-40], PROMPT).status_code == 400
    assert fleet.post(PROMPT, mm_processor_kwargs={PROMPT: 1}).status_code == 400
    assert fleet.post(PROMPT, headers={"Authorization": f"Bearer {KEY}2"}).status_code == 401
    assert fleet.http.get(f"/v1/{PROMPT}", headers={"X-Request-Id": "last"}).status_code == 404
    wait_until(lambda: any(b"last" in body for body in fleet.collector.bodies), "the spans")
    told = "".join(process.output + process.metrics() for process in fleet.everyone).encode()
    told += b"".join(fleet.collector.bodies)
    for secret in (KEY, PASSWORD, PROMPT, data_url(image)[200:240]):
        assert secret.encode() not in told


def test_every_metric_that_is_named_anywhere_exists_and_each_is_documented(fleet):
    assert fleet.post(png(90, 40), "What?").status_code == 200
    text = "".join(process.metrics() for process in fleet.everyone)
    families = list(text_string_to_metric_families(text))
    samples = [sample for family in families for sample in family.samples]
    labels = {label for sample in samples for label in sample.labels} | {"namespace", "instance"}
    for name in (
        "monitoring/alerts.yaml",
        "monitoring/dashboard.json",
        "k8s/overlays/autoscaling/scaled-object.yaml",
    ):
        source = (ROOT / "deploy" / name).read_text()
        named = set(re.findall(r"\b(?:mmstitch|process)_\w+", source))
        assert named
        assert named <= {sample.name for sample in samples}
        groups = re.findall(r"by \((.*?)\)", source) + re.findall(
            r"[{ ](\w+)(?:!=|=~?)\\?\"", source
        )
        assert {label.strip() for group in groups for label in group.split(",")} <= labels
    documented = (ROOT / "docs" / "monitoring.md").read_text()
    ours = {f.name.removesuffix("_limit") for f in families if f.name.startswith("mmstitch_")}
    assert {name for name in ours if name not in documented} == set()
    assert fleet.http.get("/metrics").text.count("mmstitch_requests_total{") > 0


def test_the_metrics_are_the_released_ones(fleet):
    """Add a new metric to the file. Never take one out."""
    assert fleet.post(png(90, 40), "What?").status_code == 200
    text = "".join(process.metrics() for process in fleet.everyone)
    released = (ROOT / "tests" / "data" / "released" / "metrics.txt").read_text().splitlines()
    assert set(re.findall("# TYPE (mmstitch_.+)", text)) == set(released)


def failovers(gateway, peer):
    return float(
        re.search(rf'mmstitch_failovers_total{{peer="{peer}"}} (.+)', gateway.metrics())[1]
    )


def test_under_load_restarting_each_in_turn_and_killing_one_of_each_fails_no_request(fleet):
    answered, seeds, stop = [], itertools.count(), threading.Event()
    client = Client(fleet.gateway.address, api_key=KEY)

    def load(over_http):
        while not stop.wait(0.05):
            seed = next(seeds)
            images = [png(70, 40, seed), png(40, 70, seed % 5)]
            if over_http:
                fleet.post(*images, "What?").raise_for_status()
            else:
                client.generate("What?", images, Sampling(2))
            answered.append(seed)

    def serve_some():
        goal = len(answered) + 8
        wait_until(lambda: len(answered) >= goal or any(w.done() for w in workers), "answers")

    def is_stalled():
        count = len(answered)
        time.sleep(2)
        return len(answered) == count

    def kill_under_a_call(victim, peer):
        """It is frozen first, so that calls meet it before the health check finds it gone."""
        before = failovers(fleet.gateway, peer)
        victim.popen.send_signal(signal.SIGSTOP)
        wait_until(lambda: is_stalled() or failovers(fleet.gateway, peer) > before, "calls on it")
        victim.popen.kill()
        serve_some()
        return failovers(fleet.gateway, peer) - before

    with client, ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(load, index % 2) for index in range(3)]
        try:
            for process in (*fleet.encoders, *fleet.tokenizers):
                serve_some()
                assert process.stop() == 0
                fleet.group.again(process).ready()
            fleet.redis.restart()
            serve_some()
            tokenizer = fleet.group.latest[fleet.tokenizers[0].port]
            tokenizer_failovers = kill_under_a_call(tokenizer, "tokenizer")
            encoder = fleet.group.latest[fleet.encoders[0].port]
            wait_until(lambda: "mmstitch_queue_tokens 0.0" not in encoder.metrics(), "an encode")
            encoder_failovers = kill_under_a_call(encoder, "encoder")
        finally:
            stop.set()
    for worker in workers:
        worker.result()
    assert tokenizer_failovers > 0
    assert encoder_failovers > 0
