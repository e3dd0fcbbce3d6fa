"""The Helm chart and the kustomize folders make the same objects, from the same choices."""

import re

import pytest

from mmstitch import settings
from tests.support import manifests
from tests.support.chart import secrets
from tests.support.manifests import COMPONENT, INSTANCE

pytestmark = pytest.mark.deploy

READERS = {
    "gateway": settings.GatewaySettings,
    "tokenizer": settings.TokenizerSettings,
    "encoder": settings.EncoderSettings,
    "vllm": settings.ConnectorSettings,
    "warm": settings.WarmSettings,
}
KEYS = ("apiKeys", "adminKeys", "warmKey", "redisPassword", "hfToken")
BASE = {"revision": "main", "secrets": secrets(*KEYS)}
GPU = BASE | {
    "secrets": secrets(*KEYS, "vllmApiKey"),
    "encoder": {"gpus": 1},
    "vllm": {"enabled": True, "toolCallParser": "hermes"},
}
AUTOSCALING = GPU | {
    "encoder": {"gpus": 1, "autoscaling": {"enabled": True}},
    "monitoring": {"podMonitor": {"enabled": True}},
}
COMPONENTS = BASE | {
    "tls": {"gatewaySecret": "mmstitch-door-tls", "internalSecret": "mmstitch-internal-tls"},
    "store": {"volume": {"enabled": True}},
    "modelCache": {"volume": {"enabled": True}},
}


def without_release(item):
    """`item` without what tells Helm's releases apart."""
    match item:
        case dict():
            dropped = (INSTANCE, "podTargetLabels")
            return {key: without_release(item[key]) for key in item if key not in dropped}
        case list():
            return [without_release(member) for member in item]
        case str():
            return re.sub(r', app_kubernetes_io_instance="\w+"', "", item)
    return item


def as_run(pod, objects):
    """A pod's template, with its variables and arguments as its program gets them."""
    spec, component = pod["spec"], pod["metadata"]["labels"][COMPONENT]
    (container,) = spec["containers"]
    variables = manifests.variables(container, objects)
    arguments = manifests.arguments(container, objects)
    # kustomize gives every pod all of its ConfigMap, and spells some arguments with it.
    read = map(settings.variable, READERS[component].flat_fields()) if component in READERS else ()
    unread = {name for name in variables if name.startswith("MMSTITCH_")} - set(read)
    unread |= {"TOOL_CALL_PARSER", "REASONING_PARSER", "SOURCE"}
    if "HF_TOKEN" in variables:  # in the chart, a Secret that is named must be there
        variables["HF_TOKEN"]["secretKeyRef"].pop("optional", None)
    container["env"] = {name: variables[name] for name in variables.keys() - unread}
    container["args"] = [word for word in arguments if word not in ("--reasoning-parser=", "--")]
    container["envFrom"] = [item for item in container.get("envFrom", ()) if "secretRef" in item]
    container.setdefault("imagePullPolicy", "IfNotPresent")
    for owner, field in [(spec, "volumes"), (container, "volumeMounts"), (container, "ports")]:
        owner[field] = {item["name"]: item for item in owner.get(field, ())}
    return pod


def specs(objects):
    """Each object's spec. Network policies are compared by what they allow."""
    objects = without_release(objects)
    found = {"callers": manifests.callers(objects)}
    for pod in manifests.pods(objects).values():
        as_run(pod, objects)
    for item in objects:
        kind, name = item["kind"], item["metadata"]["name"]
        if kind == "Service":
            item["spec"].setdefault("type", "ClusterIP")
        if kind == "NetworkPolicy":
            rules = item["spec"].get("ingress", ())
            peers = [peer for rule in rules for peer in rule.get("from", ())]
            found[kind, name] = [peer for peer in peers if "podSelector" not in peer]
        elif kind not in ("Namespace", "ConfigMap"):
            found[kind, name] = item["spec"]
    return found


@pytest.mark.parametrize(
    ("parts", "values"),
    [
        (["base"], BASE | {"backend": "none"}),
        (["overlays/cpu"], BASE),
        (["overlays/gpu-vllm"], GPU),
        (["overlays/autoscaling"], AUTOSCALING),
        (["overlays/cpu", "mutual-tls", "shared-model-cache", "store"], COMPONENTS),
    ],
    ids=["base", "cpu", "gpu-vllm", "autoscaling", "components"],
)
def test_the_objects_are_alike(chart, render, parts, values):
    helm, kustomize = specs(chart.render(values)), specs(render(*parts))
    assert helm.keys() == kustomize.keys()
    for name in helm:
        assert helm[name] == kustomize[name], name


def test_the_warm_jobs_are_alike(chart, render):
    warm = {
        "enabled": True,
        "sources": ["s3://your-bucket/images/"],
        "namespace": "default",
        "envFrom": [{"secretRef": {"name": "mmstitch-warm", "optional": True}}],
    }
    (job,) = manifests.of_kind(chart.render(BASE | {"warm": warm}), "Job")
    helm = specs([job])["Job", job["metadata"]["name"]]
    kustomize = specs(render("jobs/warm"))["Job", "mmstitch-warm"]
    # The chart's starts with the services, and stays so that an upgrade does not run it again.
    del helm["template"]["spec"]["initContainers"], kustomize["ttlSecondsAfterFinished"]
    assert helm == kustomize
