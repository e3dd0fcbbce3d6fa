"""The commands, arguments and variables of the Helm chart's pods, as processes."""

import os
import shlex
import sys

import pytest
import redis

from mmstitch import Client, Sampling, Tls, errors
from tests.support import needs
from tests.support.certificates import issue
from tests.support.chart import secrets
from tests.support.checkpoints import as_released
from tests.support.pictures import png
from tests.support.pods import SECRET, Pods
from tests.support.processes import MMSTITCH, RedisServer
from tests.support.reference import Reference
from tests.support.stores import BucketStore, Minio
from tests.support.vllm import START_SECONDS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs all of 127.0.0.0/8")

IMAGE = png(90, 40)


def start(pods, *components, seconds=180):
    started = [pods.start(name) for name in components]
    for pod in started:
        pod.pass_probes(seconds)
    return started


def terminate(started):
    """Lets the pods' shutdown delays run side by side."""
    for pod in started:
        pod.popen.terminate()


@pytest.mark.deploy
def test_with_only_a_model_it_answers_and_caches_in_redis(chart, tiny, reference, redis_program):
    objects = chart.render({"model": str(tiny)}, release="shop")
    with Pods(objects, {"redis-server": [redis_program]}, {}) as pods:
        started = start(pods, "redis", "tokenizer", "encoder", "gateway")
        with Client(f"{pods.address['gateway']}:8001") as client:
            answer = client.generate("What?", [IMAGE], Sampling(6))
            assert answer.token_ids == reference.greedy("What?", [IMAGE], 6)[0]
            client.warm(IMAGE)
            assert client.lookup([IMAGE])[0].in_redis
        with redis.Redis(pods.address["redis"], decode_responses=True) as server:
            # It would refuse other pods, but not loopback.
            assert server.config_get("protected-mode") == {"protected-mode": "no"}
        terminate(started)


@pytest.mark.deploy
def test_with_keys_and_tls_the_job_waits_and_then_warms_your_redis_and_bucket(
    chart, tiny, redis_program, tmp_path, monkeypatch
):
    images = tmp_path / "$(SHARD) 'images'"
    images.mkdir()
    for seed in range(6):
        (images / f"{seed}.png").write_bytes(png(90, 40, seed))
    with (
        RedisServer(redis_program, password=SECRET["redis-password"].strip()) as server,
        Minio(needs.program("minio")) as minio,
    ):
        for name, value in minio.variables.items():
            monkeypatch.setenv(name, value)
        bucket = BucketStore(minio)
        values = {
            "model": str(tiny),
            "backend": "none",
            "settings": {"shutdown-delay-seconds": 0},
            "secrets": secrets("apiKeys", "adminKeys", "warmKey", "redisPassword"),
            "tls": {"gatewaySecret": "public", "internalSecret": "internal"},
            "redis": {"enabled": False, "url": server.url},
            "store": {"url": bucket.url},
            "warm": {"enabled": True, "sources": [str(images)]},
        }
        objects = chart.render(values, release="1.long-" + "x" * 40)
        with Pods(objects, {"timeout": ["timeout"]}, {}, {"/tls": tmp_path}) as pods:
            public = issue(tmp_path / "door", address := pods.address["gateway"])
            issue(tmp_path / "internal", pods.address["tokenizer"], pods.address["encoder"])
            waiting = pods.start("warm", kind="initContainers").wait_for("Connection refused")
            start(pods, "tokenizer", "encoder", "gateway")
            assert waiting.wait() == 0

            assert pods.run_warm_job() == 6
            assert len([file for file in bucket.files() if file.endswith(".safetensors")]) == 6
            with Client(f"{address}:8001", api_key="key", tls=Tls(public.ca)) as client:
                assert client.prepare("What?", [IMAGE]).images[0].cache == "redis"
            assert server.client.dbsize() >= 6
            with (
                Client(f"{address}:8001", tls=Tls(public.ca)) as client,
                pytest.raises(errors.UnauthenticatedError),
            ):
                client.prepare("What?", [IMAGE])


@pytest.mark.deploy
def test_redis_takes_its_password_from_the_secret(chart, redis_program):
    objects = chart.render({"secrets": secrets("redisPassword")})
    with Pods(objects, {"redis-server": [redis_program]}, {}) as pods:
        start(pods, "redis")
        with redis.Redis(pods.address["redis"], password=SECRET["redis-password"].strip()) as known:
            assert known.ping()
        stranger = redis.Redis(pods.address["redis"], retry=None)
        with stranger, pytest.raises(redis.AuthenticationError):
            stranger.ping()


@pytest.mark.vllm
def test_its_vllm_answers_by_connector(chart, checkpoint, redis_program, plugin, tmp_path):
    model = as_released(checkpoint("llava_next"), tmp_path / "model")
    values = {
        "model": str(model),
        # A random model's answer turns on the last bits.
        "settings": {"dtype": "float32"},
        "vllm": {"enabled": True, "args": ["--dtype=float32", "--max-model-len", "auto"]},
    }
    vllm = ["env", f"PYTHONPATH={plugin}", *shlex.split(os.environ["VLLM_COMMAND"])]
    programs = {"redis-server": [redis_program], "vllm serve": vllm, "mmstitch": [MMSTITCH]}
    with Pods(chart.render(values), programs, {}) as pods:
        pods.address["vllm"] = "127.0.0.1"  # the command may be a wrapper that binds no other
        started = start(
            pods, "redis", "tokenizer", "encoder", "vllm", "gateway", seconds=START_SECONDS
        )
        started[-1].wait_for("by connector")
        with Client(f"{pods.address['gateway']}:8001") as client:
            answer = client.generate("What?", [IMAGE], Sampling(6, temperature=0))
        assert answer.token_ids == Reference(model).greedy("What?", [IMAGE], 6)[0]
        assert "repeating" not in started[-1].output
        terminate(started)
