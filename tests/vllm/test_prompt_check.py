"""The comparison of prompts, against a server with vLLM's defaults for SmolVLM."""

import logging

import pytest

from mmstitch_gateway.backends.vllm import prompt_check
from tests.support.processes import free_ports
from tests.support.services import eventually
from tests.support.vllm import vllm_server

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def server(smolvlm):
    with vllm_server(smolvlm, "--enable-scale-out", "--enable-mm-embeds") as server:
        yield server


@pytest.mark.parametrize(
    ("mode", "options", "expected"),
    [
        ("transformers", {}, "the same prompts as we do, of text and images"),
        ("file", {}, "--tokenizer-mode transformers"),
        ("transformers", {"do_image_splitting": "false"}, "--image-options"),
    ],
)
async def test_the_gateway_warns_of_a_difference_and_of_nothing_else(
    services, server, smolvlm, caplog, mode, options, expected
):
    caplog.set_level(logging.INFO, prompt_check.__name__)
    tokenizer = await services.tokenizer(smolvlm, tokenizer_mode=mode, image_options=options)
    await services.gateway(
        smolvlm,
        tokenizer.address,
        [f"127.0.0.1:{free_ports()}"],  # the comparison needs no encoder
        ready=False,
        backend="vllm",
        backend_url=[server.url],
        image_options=options,
    )
    (verdict,) = await eventually(lambda: [line for line in caplog.messages if " makes " in line])
    assert expected in verdict
    assert server.http.get("/health").is_success
