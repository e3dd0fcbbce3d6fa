"""Each Deployment's own command, arguments and variables, as processes."""

import os
import shlex
import ssl
import sys

import httpx
import pytest

from mmstitch import Client, Sampling, Tls
from tests.support.certificates import issue
from tests.support.checkpoints import as_released
from tests.support.pictures import png
from tests.support.pods import Pods
from tests.support.processes import MMSTITCH
from tests.support.reference import Reference
from tests.support.vllm import START_SECONDS, user

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs all of 127.0.0.0/8")

IMAGE = png(90, 40)
BEHIND = ("tokenizer", "encoder", "redis")


@pytest.mark.deploy
def test_the_base_starts_gateway_first_is_warmed_by_the_job_and_lives_without_redis(
    render, tiny, redis_program, tmp_path
):
    (tmp_path / "images").mkdir()
    for seed in range(6):
        (tmp_path / "images" / f"{seed}.png").write_bytes(png(90, 40, seed))
    settings = {"MMSTITCH_MODEL": tiny, "SOURCE": tmp_path / "images"}
    with Pods(
        render("base") + render("jobs/warm"), {"redis-server": [redis_program]}, settings
    ) as pods:
        gateway = pods.start("gateway").wait_for("not ready")
        assert (gateway.passes("livenessProbe"), gateway.passes("readinessProbe")) == (True, False)
        tokenizer, encoder, redis = map(pods.start, BEHIND)
        for pod in (redis, tokenizer, encoder, gateway):
            pod.pass_probes()

        assert pods.run_warm_job() == 6
        with Client(f"{pods.address['gateway']}:8001", api_key="key") as client:
            assert client.prepare("What?", [IMAGE]).images[0].cache == "redis"
            redis.stop()
            assert client.prepare("What?", [png(9, 9)]).images[0].cache == "miss"
        for pod in (tokenizer, encoder, gateway):
            pod.pass_probes()
            pod.popen.terminate()
        for pod in (tokenizer, encoder, gateway):
            pod.wait_for("shutting down")
            assert not pod.passes("readinessProbe")
        assert [pod.wait() for pod in (tokenizer, encoder, gateway)] == [0, 0, 0]


@pytest.mark.deploy
def test_the_cpu_overlay_answers_with_mutual_tls(render, tiny, reference, redis_program, tmp_path):
    objects, programs = render("overlays/cpu", "mutual-tls"), {"redis-server": [redis_program]}
    with Pods(objects, programs, {"MMSTITCH_MODEL": tiny}, {"/tls": tmp_path}) as pods:
        public = issue(tmp_path / "door", address := pods.address["gateway"])
        issue(tmp_path / "internal", pods.address["tokenizer"], pods.address["encoder"])
        started = [pods.start(name) for name in (*BEHIND, "gateway")]
        for pod in started:
            pod.pass_probes()
        ids, text = reference.greedy("What?", [IMAGE], 6)
        with Client(f"{address}:8001", api_key="key", tls=Tls(public.ca)) as client:
            assert client.generate("What?", [IMAGE], Sampling(6)).token_ids == ids
        reply = httpx.post(
            f"https://{address}:8000/v1/chat/completions",
            json={"messages": [user(IMAGE, "What?")], "max_tokens": 6},
            headers={"Authorization": "Bearer key"},
            verify=ssl.create_default_context(cafile=public.ca),
            trust_env=False,
        )
        assert reply.json()["choices"][0]["message"]["content"] == text
        for pod in started:
            pod.popen.terminate()


@pytest.mark.vllm
def test_the_vllm_overlays_answer_by_connector(render, checkpoint, redis_program, plugin, tmp_path):
    model = as_released(checkpoint("llava_next"), tmp_path / "model")
    vllm = ["env", f"PYTHONPATH={plugin}", *shlex.split(os.environ["VLLM_COMMAND"])]
    vllm += ["--dtype=float32"]  # a random model's answer turns on the last bits
    vllm += ["--max-model-len=auto"]  # the command may be a wrapper with a longer default
    programs = {"redis-server": [redis_program], "vllm serve": vllm}
    programs["mmstitch"] = ["env", "MMSTITCH_DTYPE=float32", "MMSTITCH_DEVICE=cpu", MMSTITCH]
    with Pods(render("overlays/autoscaling"), programs, {"MMSTITCH_MODEL": model}) as pods:
        pods.address["vllm"] = "127.0.0.1"  # the command may be a wrapper that binds no other
        started = [pods.start(name) for name in (*BEHIND, "vllm", "gateway")]
        for pod in started:
            pod.pass_probes(START_SECONDS)
        started[-1].wait_for("by connector")
        with Client(f"{pods.address['gateway']}:8001", api_key="key") as client:
            answer = client.generate("What?", [IMAGE], Sampling(6, temperature=0))
        assert answer.token_ids == Reference(model).greedy("What?", [IMAGE], 6)[0]
        # Without a parser, vLLM refuses any request that lets the model choose a tool.
        tools = [{"type": "function", "function": {"name": "f"}}]
        reply = httpx.post(
            f"http://{pods.address['gateway']}:8000/v1/chat/completions",
            json={"messages": [user(IMAGE, "What?")], "tools": tools, "max_tokens": 2},
            headers={"Authorization": "Bearer key"},
            timeout=START_SECONDS,
            trust_env=False,
        )
        assert reply.status_code == 200, reply.text
        started[-1].wait_for("makes the same prompts as we do")
        assert "repeating" not in started[-1].output
        assert "cannot fetch" not in started[-2].output
