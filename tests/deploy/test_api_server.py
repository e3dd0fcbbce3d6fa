"""A real API server judges the manifests. No pod runs."""

import json
import os
from pathlib import Path
from string import Template

import pytest
import yaml

from tests.support import needs
from tests.support.certificates import issue
from tests.support.processes import Process, free_ports, run, wait_until

pytestmark = [pytest.mark.deploy, pytest.mark.xdist_group("one API server")]

DEPLOY = Path(__file__).parents[2] / "deploy"
# It stands in for KEDA's own, and checks no field.
STAND_IN = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: $plural.$group}
spec:
  group: $group
  scope: Namespaced
  names: {kind: $kind, plural: $plural}
  versions:
    - name: $version
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


@pytest.fixture(scope="module")
def cluster(kubectl, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("cluster"), free_ports(3)
    files, store = issue(folder, "127.0.0.1"), f"http://127.0.0.1:{port + 1}"
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(files.ca)}
    config = {
        "clusters": [{"name": "c", "cluster": server}],
        "users": [{"name": "u", "user": {"token": "token"}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "c",
    }
    (folder / "config").write_text(json.dumps(config))
    etcd = (f"--listen-client-urls={store}", f"--advertise-client-urls={store}")
    etcd += (f"--listen-peer-urls=http://127.0.0.1:{port + 2}",)
    flags = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": files.cert,
        "tls-private-key-file": files.key,
        "token-auth-file": folder / "tokens",
        "service-account-issuer": server["server"],
        "service-account-key-file": files.key,
        "service-account-signing-key-file": files.key,
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    variables = {"KUBECONFIG": folder / "config", "KUBECACHEDIR": folder / "cache"}
    variables |= {"PATH": f"{Path(kubectl).parent}:{os.environ['PATH']}", "NO_PROXY": "127.0.0.1"}

    def call(*arguments, program=kubectl, stdin=""):
        return run(*arguments, program=program, stdin=stdin, **variables)

    with (
        Process(*etcd, program=needs.program("etcd")),
        Process(*(f"--{n}={v}" for n, v in flags.items()), program=needs.program("kube-apiserver")),
    ):
        wait_until(lambda: call("get", "--raw=/readyz").returncode == 0, "the API server")
        for kind, group, version in [
            ("ScaledObject", "keda.sh", "v1alpha1"),
            ("PodMonitor", "monitoring.coreos.com", "v1"),
        ]:
            names = {"kind": kind, "plural": f"{kind.lower()}s", "group": group, "version": version}
            assert (
                call("create", "-f", "-", stdin=Template(STAND_IN).substitute(names)).returncode
                == 0
            )
        call("wait", "--for=condition=established", "crd", "--all")
        assert call(program=DEPLOY / "k8s" / "create-secret").stderr == ""
        yield call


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
    templates = [o["spec"]["template"] for o in objects if o["kind"] in ("Deployment", "Job")]
    policies = [o["spec"] for o in objects if o["kind"] == "NetworkPolicy"]

    def selects(selector, labels):
        listed = (labels.get(e["key"]) in e["values"] for e in selector.get("matchExpressions", ()))
        return selector.get("matchLabels", {}).items() <= labels.items() and all(listed)

    def reaches(source, target, port):
        own = [policy for policy in policies if selects(policy["podSelector"], target)]
        rules = [rule for policy in own for rule in policy.get("ingress", ())]
        return not own or any(
            {"port": port} in rule["ports"]
            and any(
                "podSelector" in peer and selects(peer["podSelector"], source)
                for peer in rule.get("from", [{"podSelector": {}}])
            )
            for rule in rules
        )

    name = "app.kubernetes.io/component"
    sources = [*(template["metadata"]["labels"] for template in templates), {name: "stranger"}]
    found = {
        (target["metadata"]["labels"][name], port["name"]): {
            s[name]
            for s in sources
            if reaches(s, target["metadata"]["labels"], port["containerPort"])
        }
        for target in templates
        for port in target["spec"]["containers"][0].get("ports", ())
    }
    anyone = {source[name] for source in sources}
    assert {place: callers for place, callers in found.items() if callers} == {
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
