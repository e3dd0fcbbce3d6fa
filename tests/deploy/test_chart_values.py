"""The Helm chart refuses values that cannot work, and names them."""

import json
import shutil

import pytest
import yaml

from tests.support.chart import CHART

pytestmark = pytest.mark.deploy

WARM = "warm.enabled=true,warm.sources={a}"
SCHEMA = json.loads((CHART / "values.schema.json").read_text())


def sections(values, path=()):
    """The path of each map in `values` whose keys the chart chooses."""
    yield path
    for name, value in values.items():
        if isinstance(value, dict) and name not in ("labels", "annotations"):
            yield from sections(value, (*path, name))


def test_an_unknown_key_is_refused_in_every_section(chart):
    paths = sections(yaml.safe_load((CHART / "values.yaml").read_text()))
    typos = {".".join((*path, f"typo{number}x")) for number, path in enumerate(paths)}
    message = chart.refusal(*(f"--set={typo}=1" for typo in typos))
    assert [typo for typo in typos if typo.rpartition(".")[2] not in message] == []


@pytest.mark.parametrize(
    "given",
    [
        "settings.max-image-byte=1",
        "settings.MMSTITCH_LOG_LEVEL=debug",
        "settings.log-level=verbose",
        "settings.max-image-bytes=64Mi",
        "settings.max-open-requests=0",
        "settings.max-embedding-bytes=9007199254740999",
        "revision=1234567",  # as a number, a commit may have lost its zeros
        "image.tag=2",
        "image.registry=https://example.com",
        "backend=sglang",
        "vllm.url=vllm:8000",
        "vllm.url=http://user:password@vllm",
        "redis.url=redis:6379",
        "store.url=/store",
        "store.volume.size=1TB",
        "encoder.gpus=2",
        "encoder.resources.limit=1Gi",
        "encoder.resources.limits.gpu=1",
        "secrets.apiKeys=default:key",
        "networkPolicy.clients[0].podSelector.app=shop",
        "redis.enabled=null",
    ],
)
def test_a_value_of_the_wrong_form_is_named(chart, given):
    message = chart.refusal(f"--set={given}")
    assert "schema" in message
    assert given.partition("=")[0].rpartition(".")[2] in message


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("model=", "model"),
        ("secrets.apiKeys.key=mine", "secrets.apiKeys.key secrets.apiKeys.name"),
        ("vllm.enabled=true,vllm.url=http://a", "vllm.enabled vllm.url"),
        ("backend=vllm", "backend vllm.enabled vllm.url"),
        ("backend=local,vllm.enabled=true", "backend vllm.enabled"),
        ("backend=none,vllm.url=http://a", "backend vllm.url"),
        ("secrets.vllmApiKey.name=a", "secrets.vllmApiKey backend"),
        ("vllm.url=http://a,vllm.args={-a}", "vllm.args vllm.enabled"),
        ("networkPolicy.vllm[0].ipBlock.cidr=a", "networkPolicy.vllm vllm.url"),
        (
            "redis.enabled=false,settings.backend-transport=connector",
            "settings.backend-transport redis.enabled",
        ),
        ("redis.url=redis://a", "redis.url redis.enabled"),
        ("secrets.redisUrl.name=a", "secrets.redisUrl redis.enabled"),
        (
            "redis.enabled=false,redis.url=redis://a,secrets.redisUrl.name=a",
            "redis.url secrets.redisUrl",
        ),
        ("redis.enabled=false,redis.url=redis://:hush@a", "redis.url secrets.redisPassword"),
        ("redis.enabled=false,secrets.redisPassword.name=a", "secrets.redisPassword redis.url"),
        ("networkPolicy.enabled=false", "networkPolicy.enabled secrets.redisPassword"),
        ("redis.resources.limits.memory=4096Mi", "redis.resources.limits.memory redis.memoryGiB"),
        ("store.url=s3://a,store.volume.enabled=true", "store.url store.volume.enabled"),
        ("settings.store-live-traffic=true", "settings.store-live-traffic store.url"),
        ("store.volume.existingClaim=a", "store.volume.existingClaim store.volume.enabled"),
        (
            "modelCache.volume.enabled=true,modelCache.volume.existingClaim=a,"
            "modelCache.volume.storageClass=b",
            "modelCache.volume.existingClaim modelCache.volume.storageClass",
        ),
        ("gateway.autoscaling.minReplicas=9", "autoscaling.minReplicas autoscaling.maxReplicas"),
        (
            "encoder.autoscaling.enabled=true,settings.max-queue-tokens=65536",
            "encoder.autoscaling.queueTokens settings.max-queue-tokens",
        ),
        ("warm.enabled=true", "warm.enabled warm.sources"),
        (f"{WARM},redis.enabled=false", "warm.enabled redis.enabled store.url"),
        (f"{WARM},secrets.apiKeys.name=a", "secrets.warmKey secrets.apiKeys"),
        (f"{WARM},warm.namespace=shop", "warm.namespace secrets.adminKeys"),
        ("settings.api-keys=default:hush", "settings.api-keys secrets.apiKeys"),
        ("settings.redis-url=redis://a", "settings.redis-url redis.url"),
        ("encoder.resources.requests.memory=20G", "encoder.resources.requests.memory 17Gi"),
        ("gateway.resources.limits.cpu=500m", "gateway.resources.requests.cpu limits.cpu"),
        ("volumeMounts[0].name=weights,volumeMounts[0].mountPath=/a", "volumeMounts weights"),
    ],
)
def test_values_that_contradict_each_other_are_named(chart, given, named):
    message = chart.refusal(f"--set={given}")
    assert "schema" not in message
    assert [name for name in named.split() if name not in message] == []
    assert "hush" not in message


def test_metrics_that_nobody_may_read_are_refused(chart):
    closed = {"networkPolicy": {"monitoring": []}}
    assert chart.render(closed)
    message = chart.refusal("--set=monitoring.podMonitor.enabled=true", values=closed)
    assert "monitoring.podMonitor.enabled" in message
    assert "networkPolicy.monitoring" in message


def test_every_secret_setting_is_kept_out_of_the_values():
    reserved = yaml.safe_load((CHART / "files/reserved-settings.yaml").read_text()).keys()
    names = SCHEMA["properties"]["settings"]["properties"].keys()
    assert {n for n in names if n.endswith(("-key", "-keys", "-password"))} < reserved <= names


def test_a_clone_without_symbolic_links_is_told_so(chart, tmp_path):
    copy = shutil.copytree(CHART, tmp_path / "copy")
    (copy / "files/dashboard.json").write_text(str((CHART / "files/dashboard.json").readlink()))
    done = chart.template({"monitoring": {"dashboard": {"enabled": True}}}, source=copy)
    assert "core.symlinks" in done.stderr
