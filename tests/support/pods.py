"""Runs the manifests' containers as processes, each on a loopback address of its own.

Their commands, arguments, variables, ports and probes are the manifests'. Only addresses, the model
and mounted paths are replaced.
"""

import json
import random
import re
import socket
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx

from tests.support.manifests import COMPONENT, expand
from tests.support.processes import Process, wait_until

SECRET = {
    "redis-password": "password\n",
    "api-keys": "default:key",
    "admin-keys": "old,admin",
    "warm-key": "admin",
    "vllm-api-key": "vllm",
}


class Pods(ExitStack):
    def __init__(self, objects, programs, settings, mounts=()):
        """`settings` replace values of the ConfigMaps, and `mounts` paths in any value."""
        super().__init__()
        self._objects, self._programs, self._settings = objects, programs, settings
        self._mounts = dict(mounts)
        net = (
            f"127.{random.SystemRandom().randrange(1, 255)}.{random.SystemRandom().randrange(255)}"
        )
        names = ("gateway", "tokenizer", "encoder", "redis", "vllm", "warm")
        self.address = {name: f"{net}.{number}" for number, name in enumerate(names, 1)}
        self._hosts = {
            service["metadata"]["name"]: service["spec"]["selector"][COMPONENT]
            for service in self._all("Service")
        }

    def start(self, component, index=0, kind="containers"):
        """Starts the component's container, or with `kind` its init container."""
        (pod,) = (
            owner["spec"]["template"]
            for owner in self._all("Deployment", "Job")
            if owner["metadata"]["labels"][COMPONENT] == component
        )
        (container,) = pod["spec"][kind]
        variables = {n: self._local(v, component) for n, v in self._variables(container, index)}
        arguments = [self._local(expand(word, variables), component) for word in container["args"]]
        shell = container["command"][:3] if container["command"][0] == "sh" else []
        name = " ".join(container["command"][len(shell) :])
        own = self._programs.get(name) or [Path(sys.executable).with_name(name)]
        program, *first = *shell, *own
        process = self.enter_context(Process(*first, *arguments, program=program, **variables))
        process.passes = lambda probe: self._probe(container, probe, self.address[component])

        def pass_probes(seconds=180):
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):

                def passed(probe=probe):
                    assert process.popen.poll() is None, process.output
                    return process.passes(probe)

                wait_until(passed, f"the {probe} of the {component}", seconds)

        process.pass_probes = pass_probes
        return process

    def run_warm_job(self):
        """Runs its two pods to their end, and returns how many images they encoded."""
        encoded = 0
        for pod in [self.start("warm", index) for index in range(2)]:
            assert pod.wait() == 0, pod.output
            # A shard may be empty by chance, and its pod says so after the summary.
            (summary,) = (line for line in pod.output.splitlines() if line.startswith("{"))
            encoded += json.loads(summary)["encoded"]
        return encoded

    def _all(self, *kinds):
        return [item for item in self._objects if item["kind"] in kinds]

    def _variables(self, container, index):
        maps = {item["metadata"]["name"]: item["data"] for item in self._all("ConfigMap")}
        for source in container.get("envFrom", ()):
            if "configMapRef" in source:
                for name, value in maps[source["configMapRef"]["name"]].items():
                    yield name, str(self._settings.get(name, value))
        for variable in container.get("env", ()):
            match variable.get("valueFrom"):
                case None:
                    yield variable["name"], expand(variable["value"], {})
                case {"secretKeyRef": {"optional": True}}:
                    pass
                case {"secretKeyRef": {"key": key}}:
                    yield variable["name"], SECRET[key]
                case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                    yield variable["name"], container["resources"]["requests"]["cpu"]
                case other:
                    assert "job-completion-index" in other["fieldRef"]["fieldPath"]
                    yield variable["name"], str(index)

    def _local(self, text, component):
        for host, owner in self._hosts.items():
            before_port = rf"(?<![-\w]){host}(?=:\d|/\d{{4}}\b)"
            text = re.sub(before_port, self.address[owner], text)
        for path, local in self._mounts.items():
            text = re.sub(f"^{path}\\b", str(local), text)
        return text.replace("0.0.0.0", self.address[component])

    def _probe(self, container, name, address):
        probe = container[name]
        action = probe.get("httpGet") or probe["tcpSocket"]
        (port,) = (p["containerPort"] for p in container["ports"] if p["name"] == action["port"])
        with suppress(OSError, httpx.TransportError):
            if "httpGet" not in probe:
                with socket.create_connection((address, port)):
                    return True
            url = f"http://{address}:{port}{action['path']}"
            return httpx.get(url, trust_env=False, verify=False).is_success
        return False
