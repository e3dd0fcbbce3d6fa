"""The pods' memory limits follow the table in docs/deploy.md."""

import pytest

from mmstitch.settings import EncoderSettings, GatewaySettings, TokenizerSettings
from tests.support import memory_table
from tests.support.memory_table import GIB

pytestmark = pytest.mark.deploy

CONTEXT_LENGTH = 131_072
# Beside the table: the tower and its embeddings in transit, and the local backend's model.
ROOM_FOR_THE_MODEL = {"encoder": 2 * GIB, "local backend": 2 * GIB}


@pytest.mark.parametrize("name", ["base", "overlays/cpu", "overlays/gpu-vllm"])
def test_each_limit_is_above_what_the_settings_allow(render, monkeypatch, name):
    objects = render(name)
    for config in (o for o in objects if o["kind"] == "ConfigMap"):
        for variable, value in config["data"].items():
            monkeypatch.setenv(variable, value)
    resources = {
        o["metadata"]["name"]: o["spec"]["template"]["spec"]["containers"][0]["resources"]
        for o in objects
        if o["kind"] == "Deployment"
    }
    gateway = GatewaySettings.load(port=1, tokenizer="a:1", encoder="a:1")
    is_local = gateway.llm.backend == "local"
    threads = int(resources["mmstitch-encoder"]["requests"]["cpu"])
    needed = {
        "gateway": memory_table.gateway(gateway) + is_local * ROOM_FOR_THE_MODEL["local backend"],
        "tokenizer": memory_table.tokenizer(TokenizerSettings.load(port=1), CONTEXT_LENGTH),
        "encoder": memory_table.encoder(EncoderSettings.load(port=1), threads)
        + ROOM_FOR_THE_MODEL["encoder"],
    }
    for service, most in needed.items():
        limit = int(resources[f"mmstitch-{service}"]["limits"]["memory"].removesuffix("Gi")) * GIB
        assert most <= limit < most + GIB, f"the {service} needs {most / GIB:.2f} GiB"
