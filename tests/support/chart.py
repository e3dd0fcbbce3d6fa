"""Runs Helm on the chart."""

import json
from pathlib import Path

import yaml

from tests.support.processes import run

CHART = Path(__file__).parents[2] / "deploy/helm/mmstitch"
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def secrets(*names):
    """Values that take these from the Secret that deploy/k8s/create-secret makes."""
    return {name: {"name": "mmstitch"} for name in names}


# Every object that the chart can make.
EVERYTHING = {
    "secrets": secrets("apiKeys", "adminKeys", "warmKey", "redisPassword", "vllmApiKey"),
    "tls": {"gatewaySecret": "public", "internalSecret": "internal"},
    "image": {"registry": "registry.example.com:5000/ml", "pullSecrets": ["pull"]},
    "gateway": {"autoscaling": {"enabled": True}},
    "tokenizer": {"autoscaling": {"enabled": True}},
    "encoder": {"gpus": 1, "autoscaling": {"enabled": True}},
    "vllm": {"enabled": True, "gpus": 2},
    "store": {"volume": {"enabled": True, "storageClass": "nfs"}},
    "modelCache": {"volume": {"enabled": True}},
    "monitoring": {name: {"enabled": True} for name in ("podMonitor", "alerts", "dashboard")},
    "warm": {"enabled": True, "sources": ["s3://bucket/images/"]},
}


class Chart:
    def __init__(self, program, folder):
        self.program, self._folder = program, folder
        folder.mkdir()

    def values_file(self, values=()):
        """A file with `values`, and with a model unless they have one."""
        path = self._folder / "values.json"
        path.write_text(json.dumps({"model": MODEL, **dict(values)}, ensure_ascii=False))
        return path

    def helm(self, *arguments):
        """Runs Helm with no cluster."""
        return run(*arguments, program=self.program, KUBECONFIG=self._folder / "absent")

    def template(self, values=(), *flags, release="mmstitch", source=CHART):
        place = ("--namespace=mmstitch", "--values", self.values_file(values))
        return self.helm("template", release, source, *place, *flags)

    def render(self, values=(), *flags, **options):
        done = self.template(values, *flags, **options)
        assert done.returncode == 0, done.stderr
        return [item for item in yaml.safe_load_all(done.stdout) if item]

    def refusal(self, *flags, values=()):
        done = self.template(values, *flags)
        assert (done.returncode, done.stdout) == (1, "")
        return done.stderr.partition("Error:")[2]
