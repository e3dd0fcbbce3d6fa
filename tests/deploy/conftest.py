import json
import os
import subprocess
from pathlib import Path
from string import Template

import pytest
import yaml

from tests.support import needs
from tests.support.certificates import issue
from tests.support.chart import Chart
from tests.support.processes import Process, free_ports, run, wait_until

K8S = Path(__file__).parents[2] / "deploy" / "k8s"
# It stands in for KEDA's and the Prometheus Operator's own, and checks no field.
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


@pytest.fixture(scope="session")
def kubectl():
    return needs.program("kubectl")


@pytest.fixture
def render(kubectl, tmp_path):
    """The objects of a folder under deploy/k8s, with any components added as a user would."""

    def objects(name, *components):
        folder = tmp_path / "kustomization"
        folder.mkdir(exist_ok=True)
        root = "../" * len(folder.parts[1:]) + str(K8S)[1:]
        own = {"resources": [f"{root}/{name}"]}
        own["components"] = [f"{root}/components/{component}" for component in components]
        (folder / "kustomization.yaml").write_text(yaml.safe_dump(own))
        done = subprocess.run([kubectl, "kustomize", folder], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return list(yaml.safe_load_all(done.stdout))

    return objects


@pytest.fixture
def chart(tmp_path):
    return Chart(needs.program("helm"), tmp_path / "helm")


@pytest.fixture(scope="session")
def cluster(kubectl, tmp_path_factory):
    """A real API server, as a function that runs kubectl or another `program` against it."""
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
            ("PrometheusRule", "monitoring.coreos.com", "v1"),
        ]:
            names = {"kind": kind, "plural": f"{kind.lower()}s", "group": group, "version": version}
            assert (
                call("create", "-f", "-", stdin=Template(STAND_IN).substitute(names)).returncode
                == 0
            )
        call("wait", "--for=condition=established", "crd", "--all")
        assert call(program=K8S / "create-secret").stderr == ""
        yield call
