"""The gateway compares its prompts with each vLLM server's. tests/vllm has the real server."""

import asyncio
import base64
import logging

import pytest
from prometheus_client import REGISTRY
from starlette.responses import JSONResponse

from mmstitch import Chat
from mmstitch_gateway.backends.vllm import prompt_check
from tests.support.reference import Reference
from tests.support.services import eventually
from tests.support.stand_in import StandIn, error


class Rendering(StandIn):
    """It renders a chat with transformers' processor, as vLLM does."""

    def __init__(self, model, edit=lambda text: text, takes_images=True, **kwargs):
        super().__init__(model)
        self.reference, self.kwargs = Reference(model), kwargs
        self.edit, self.takes_images = edit, takes_images
        self.may_answer = asyncio.Event()

    async def _render(self, request):
        body = await request.json()
        if "kv_transfer_params" in body:
            return await super()._render(request)
        await self.may_answer.wait()
        *images, text = body["messages"][0]["content"]
        if images and not self.takes_images:
            return JSONResponse(error(400, "At most 0 image(s) may be provided."), 400)
        files = [base64.b64decode(image["image_url"]["url"].partition(",")[2]) for image in images]
        chat = Chat.question(self.edit(text["text"]), len(files))
        return JSONResponse({"token_ids": self.reference.token_ids(chat, files, **self.kwargs)})


def mismatches():
    labels = ({"probe": "text"}, {"probe": "image"})
    return [REGISTRY.get_sample_value("mmstitch_prompt_mismatches", label) for label in labels]


@pytest.fixture(autouse=True)
def quick(monkeypatch, caplog):
    monkeypatch.setattr(prompt_check, "_POLL_SECONDS", 0.01)
    caplog.set_level(logging.INFO, prompt_check.__name__)


async def test_each_server_is_compared_and_a_difference_names_the_flag_to_set(
    services, tiny, caplog
):
    servers = {
        "same": Rendering(tiny),
        "no tower": Rendering(tiny, takes_images=False),
        "digits": Rendering(tiny, edit=lambda text: text.replace("\n\n1", "\n\n\n1")),
        "template": Rendering(tiny, edit=lambda text: f"Be brief. {text}"),
        "options": Rendering(tiny, do_image_splitting=False),
    }
    for server in servers.values():
        await services.enter_async_context(server.running())
    urls = [server.url for server in servers.values()]
    gateway = await services.gateway(tiny, backend="vllm", backend_url=urls)
    assert (await gateway.client.generate("What?")).text  # while no probe is answered
    for server in servers.values():
        server.may_answer.set()

    def verdict(name):
        address = f":{servers[name].port} makes "
        return "\n".join(line for line in caplog.messages if address in line)

    await eventually(lambda: all(map(verdict, servers)))
    assert verdict("same").endswith("the same prompts as we do, of text and images")
    assert verdict("no tower").endswith("the same prompts as we do, of text")
    assert "numbered list" in verdict("digits")
    assert verdict("digits").endswith("--tokenizer-mode transformers")
    assert "--chat-template" in verdict("template")
    assert "--image-options" not in verdict("template")
    assert "--image-options" in verdict("options")
    assert "do_image_splitting=true,longest_edge=96" in verdict("options")
    assert mismatches() == [2, 1]


async def test_a_server_is_compared_when_it_joins_and_again_when_it_comes_back(
    services, tiny, caplog
):
    server = Rendering(tiny, do_image_splitting=False)
    server.may_answer.set()
    gateway = await services.gateway(tiny, ready=False, backend="vllm", backend_url=[server.url])
    async with server.running():
        await eventually(lambda: mismatches() == [0, 1])
    await eventually(lambda: mismatches() == [0, 0])
    server.kwargs = {}
    async with server.running():
        await eventually(lambda: "the same prompts" in caplog.text)
        await eventually(gateway.is_ready)
        assert mismatches() == [0, 0]
