"""A real API server judges the manifests. No pod runs."""

import json
from pathlib import Path

import pytest
import yaml

from tests.support import manifests, needs
from tests.support.processes import run

pytestmark = [pytest.mark.deploy, pytest.mark.xdist_group("one API server")]

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.mark.parametrize(
    "parts",
    [
        ["base"],
        *([f"overlays/{folder.name}"] for folder in sorted((DEPLOY / "k8s/overlays").iterdir())),
        ["overlays/gpu-vllm", "mutual-tls", "shared-model-cache", "store"],
        ["jobs/warm"],
    ],
    ids="+".join,
)
def test_it_is_accepted_with_no_warning(cluster, render, parts):
    objects = render(*parts)
    done = cluster("apply", "--validate=strict", "-f", "-", stdin=yaml.safe_dump_all(objects))
    assert (done.returncode, done.stderr) == (0, "")

    keys = json.loads(cluster("get", "-n=mmstitch", "secret/mmstitch", "-o=json").stdout)["data"]
    pods = [o["spec"]["template"] for o in objects if o["kind"] in ("Deployment", "Job")]
    variables = [v for pod in pods for c in pod["spec"]["containers"] for v in c["env"]]
    wanted = [v.get("valueFrom", {}).get("secretKeyRef") for v in variables]
    assert {ref["key"] for ref in wanted if ref and not ref.get("optional")} <= keys.keys()


def test_the_namespace_does_warn_of_a_pod_that_is_not_restricted(cluster):
    done = cluster("create", "-n=mmstitch", "deployment", "loose", "--image=a", "--dry-run=server")
    assert 'would violate PodSecurity "restricted' in done.stderr


def test_who_may_reach_whom(render):
    objects = render("overlays/gpu-vllm") + render("jobs/warm")
    anyone = {"gateway", "tokenizer", "encoder", "redis", "vllm", "warm", "stranger"}
    assert manifests.callers(objects) == {
        ("gateway", "http"): anyone,
        ("gateway", "grpc"): anyone,
        ("tokenizer", "grpc"): {"gateway"},
        ("encoder", "grpc"): {"gateway"},
        ("encoder", "connector"): {"vllm"},
        ("vllm", "http"): {"gateway"},
        ("redis", "redis"): {"encoder", "vllm"},
    }


def test_promtool_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    dashboard = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())
    queries = [
        t["expr"].replace("$__rate_interval", "1m")
        for p in dashboard["panels"]
        for t in p["targets"]
    ]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": rules}]}))
    files = (DEPLOY / "monitoring/alerts.yaml", tmp_path / "rules")
    done = run("check", "rules", *files, program=needs.program("promtool"))
    assert done.returncode == 0, done.stdout + done.stderr
