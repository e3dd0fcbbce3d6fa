"""What the Helm chart renders."""

import json
import re

import pytest
import yaml

import mmstitch
from mmstitch.settings import EncoderSettings, GatewaySettings
from tests.support import manifests
from tests.support.chart import CHART, EVERYTHING, MODEL
from tests.support.manifests import arguments, container, of_kind, pods, variables

pytestmark = pytest.mark.deploy

ROOT = CHART.parents[2]
AWKWARD = "a \"b\": {c} #d \\n $(HF_HOME) $$ $ {{ .Release.Name }} é猫😀 'e'"


def test_with_only_a_model_it_passes_lint_and_renders_the_same_each_time(chart):
    lint = chart.helm("lint", "--strict", CHART, f"--set=model={MODEL}")
    assert lint.returncode == 0, lint.stdout
    assert pods(chart.render()).keys() == {"gateway", "tokenizer", "encoder", "redis"}
    for values in ({}, EVERYTHING):
        assert chart.template(values).stdout == chart.template(values).stdout != ""


def test_with_only_a_model_it_needs_nothing_else_in_the_cluster(chart):
    text = chart.template().stdout
    assert re.findall(r"(?i)secret|configMap|claim|keda|coreos|nvidia", text) == []


def test_no_template_asks_the_cluster_the_clock_or_chance():
    text = "".join(path.read_text() for path in (CHART / "templates").iterdir())
    actions = " ".join(re.findall(r"{{(?!-? ?/\*)(.*?)}}", text, re.DOTALL))
    unsteady = r"\b(lookup|now|date|rand\w+|uuidv4|shuffle|gen[A-Z]\w+|keys|Capabilities)\b"
    assert re.findall(unsteady, actions) == []


def test_the_chart_and_every_image_have_the_packages_version():
    about = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert (about["version"], about["appVersion"]) == (mmstitch.__version__,) * 2
    files = [*(ROOT / "deploy/k8s").rglob("*.yaml"), *(ROOT / "deploy/docker").iterdir()]
    text = "".join(path.read_text() for path in files)
    assert set(re.findall(r"\bmmstitch[-a-z]*:(\d+\.\S+)", text)) == {mmstitch.__version__}


def test_the_package_holds_the_alerts_and_the_dashboard(chart, tmp_path):
    assert chart.helm("package", CHART, "--destination", tmp_path).returncode == 0
    objects = chart.render(EVERYTHING, source=next(tmp_path.glob("*.tgz")))
    (rule,), (dashboard,) = of_kind(objects, "PrometheusRule"), of_kind(objects, "ConfigMap")
    assert rule["spec"] == yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())
    assert dashboard["data"] == {
        "mmstitch.json": (ROOT / "deploy/monitoring/dashboard.json").read_text()
    }


def test_the_values_in_the_docs_render(chart):
    blocks = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/helm.md").read_text(), re.DOTALL)
    assert blocks
    for block in blocks:
        assert pods(chart.render(yaml.safe_load(block)))


def test_text_stays_text(chart):
    values = {
        "model": f"/{AWKWARD}",
        "revision": "1e3",
        "settings": {"namespace": f"{AWKWARD}\n---\nkind: Secret"},
        "secrets": {"adminKeys": {"name": "123", "key": "no"}, "warmKey": {"name": "1e3"}},
        "gateway": {"podAnnotations": {"a": f"{AWKWARD}\n---\nb"}, "podLabels": {"b": "on"}},
        "vllm": {"enabled": True, "args": [AWKWARD, "--max-model-len", 1048576]},
        "store": {"url": f"s3://{AWKWARD}"},
        "warm": {"enabled": True, "sources": ["--odd", "$(SHARD)", AWKWARD], "namespace": "null"},
    }
    objects = chart.render(values)
    gateway, encoder, vllm, warm = (
        container(objects, name) for name in ("gateway", "encoder", "vllm", "warm")
    )
    given = variables(gateway)
    assert (given["MMSTITCH_MODEL"], given["MMSTITCH_REVISION"]) == (f"/{AWKWARD}", "1e3")
    assert given["MMSTITCH_NAMESPACE"] == values["settings"]["namespace"]
    assert given["MMSTITCH_ADMIN_KEYS"] == {"secretKeyRef": {"name": "123", "key": "no"}}
    metadata = pods(objects)["gateway"]["metadata"]
    assert (metadata["annotations"]["a"], metadata["labels"]["b"]) == (f"{AWKWARD}\n---\nb", "on")
    assert variables(encoder)["MMSTITCH_STORE_URL"] == f"s3://{AWKWARD}"
    assert arguments(vllm)[0] == f"/{AWKWARD}"
    assert arguments(vllm)[-3:] == [AWKWARD, "--max-model-len", "1048576"]
    in_a_pod = [manifests.expand(word, {"SHARD": "1"}) for word in warm["args"]]
    assert in_a_pod[2:] == ["--shard=1/2", "--", "--odd", "$(SHARD)", AWKWARD]
    assert variables(warm)["MMSTITCH_NAMESPACE"] == "null"


def test_the_services_read_each_kind_of_setting_as_it_was_given(chart, monkeypatch):
    settings = {
        "max-embedding-bytes": 2**53 - 1,
        "max-image-pixels": 1_000_000,
        "drain-seconds": 600.5,
        "tile-ttl-seconds": 0,
        "log-requests": False,
        "log-format": None,
        "image-options": {"max_pixels": 1_048_576, "do_pan_and_scan": True},
        "allowed-image-hosts": ["*.example.com", "example.org:8443"],
        "allowed-origins": "*",
    }
    settings["memory-cache-bytes"] = "4294967296"
    flags = "--set=settings.max-queue-tokens=30000000,settings.shutdown-delay-seconds=7.5"
    objects = chart.render({"settings": settings, "revision": None}, flags)
    for name in ("gateway", "encoder"):
        for variable, value in variables(container(objects, name)).items():
            if variable.startswith("MMSTITCH_"):
                monkeypatch.setenv(variable, value)
    read = dict(GatewaySettings.load(port=1, tokenizer="a:1", encoder="a:1").flat_values())
    read |= EncoderSettings.load(port=1).flat_values()
    expected = settings | {
        "log-format": "text",
        "image-options": {"max_pixels": "1048576", "do_pan_and_scan": "true"},
        "allowed-origins": ["*"],
        "memory-cache-bytes": 2**32,
        "max-queue-tokens": 30_000_000,
        "shutdown-delay-seconds": 7.5,
        "revision": None,
    }
    assert {name: read[name.replace("-", "_")] for name in expected} == expected
    assert pods(objects)["gateway"]["spec"]["terminationGracePeriodSeconds"] > 7.5 + 600.5


def test_a_pods_own_values_go_over_the_shared_ones_and_the_charts(chart):
    toleration = {"key": "spot", "operator": "Exists"}
    values = {
        "env": [{"name": "HF_HOME", "value": "/a"}, {"name": "B", "value": "shared"}],
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "mine"}}],
        "encoder": {
            "gpus": 1,
            "image": "example.com/own@sha256:00",
            "env": [{"name": "B", "value": "own $(HF_HOME)"}],
            "resources": {"limits": {"memory": "40Gi"}},
            "tolerations": [toleration],
            "nodeSelector": {"pool": "gpu"},
            "serviceAccountName": "s3",
            "podLabels": {manifests.COMPONENT: "other"},
        },
    }
    objects = chart.render(values)
    encoder, spec = container(objects, "encoder"), pods(objects)["encoder"]["spec"]
    assert len(encoder["env"]) == len(variables(encoder))
    assert variables(encoder)["B"] == "own /a"
    assert variables(container(objects, "gateway"))["B"] == "shared"
    assert encoder["image"] == "example.com/own@sha256:00"
    assert encoder["resources"]["limits"] == {"memory": "40Gi", "nvidia.com/gpu": 1}
    assert [volume for volume in spec["volumes"] if volume["name"] == "models"] == values["volumes"]
    assert [item["key"] for item in spec["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert (spec["nodeSelector"], spec["serviceAccountName"]) == ({"pool": "gpu"}, "s3")


def test_a_setting_rolls_the_services_but_neither_vllm_nor_redis(chart):
    before = pods(chart.render(EVERYTHING))
    after = pods(chart.render(EVERYTHING, "--set=settings.log-level=debug"))
    rolled = {name for name in before if before[name] != after[name]}
    assert rolled == {"gateway", "tokenizer", "encoder"}


def test_your_own_vllm_reaches_redis_and_the_rows_only_once_it_is_named(chart):
    theirs = {"vllm": {"url": "http://a:8000, https://b/v1"}}
    strangers = {"their vllm": {"app": "vllm"}}
    objects = chart.render(theirs)
    assert "vllm" not in pods(objects)
    given = variables(container(objects, "gateway"))
    assert given["MMSTITCH_BACKEND"] == "vllm"
    assert given["MMSTITCH_BACKEND_URL"] == theirs["vllm"]["url"]
    assert manifests.callers(objects, strangers)["redis", "redis"] == {"encoder"}
    assert "MMSTITCH_CONNECTOR_PORT" not in variables(container(objects, "encoder"))

    peers = [{"podSelector": {"matchLabels": {"app": "vllm"}}}]
    objects = chart.render(theirs | {"networkPolicy": {"vllm": peers}})
    callers = manifests.callers(objects, strangers)
    assert callers["redis", "redis"] == {"encoder", "their vllm"}
    assert callers["encoder", "connector"] == {"their vllm"}
    assert callers["encoder", "grpc"] == {"gateway"}


def test_without_redis_vllm_starts_without_the_connector(chart):
    objects = chart.render({"vllm": {"enabled": True}, "redis": {"enabled": False}})
    assert re.findall("(?i)redis|connector", json.dumps(pods(objects))) == []


def test_a_gateway_with_named_clients_also_admits_the_warm_job(chart):
    clients = [{"podSelector": {"matchLabels": {"app": "shop"}}}]
    objects = chart.render(EVERYTHING | {"networkPolicy": {"clients": clients}})
    callers = manifests.callers(objects, {"shop": {"app": "shop"}})
    assert callers["gateway", "grpc"] == {"shop", "warm"}


def test_releases_in_one_namespace_share_no_name_and_no_pod(chart):
    names = ["mmstitch", "mmstitch-gateway", "a", "a-mmstitch", "1.a", "1-a"]
    names += ["x" * 52 + "1", "x" * 52 + "2"]
    releases = {name: chart.render(EVERYTHING, release=name) for name in names}
    every = [(o["kind"], o["metadata"]["name"]) for objects in releases.values() for o in objects]
    assert len(every) == len(set(every))

    for name, objects in releases.items():
        others = {
            (other, component): pod["metadata"]["labels"]
            for other in releases.keys() - {name}
            for component, pod in pods(releases[other]).items()
        }
        selectors = [{"matchLabels": o["spec"]["selector"]} for o in of_kind(objects, "Service")]
        selectors += [o["spec"]["podSelector"] for o in of_kind(objects, "NetworkPolicy")]
        owners = of_kind(objects, "Deployment", "PodDisruptionBudget", "PodMonitor")
        selectors += [o["spec"]["selector"] for o in owners]
        assert not any(manifests.selects(s, pod) for s in selectors for pod in others.values())
        callers = manifests.callers(objects, others)
        assert {place[0] for place in callers if callers[place] & others.keys()} == {"gateway"}
        (scaler,) = of_kind(objects, "ScaledObject")
        assert f'instance="{name}"' in scaler["spec"]["triggers"][0]["metadata"]["query"]
