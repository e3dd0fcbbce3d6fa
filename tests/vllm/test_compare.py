"""`mmstitch compare` on SmolVLM. One vLLM server is the stock side, and backs the gateways too."""

import asyncio
import json
import shutil

import pytest
import torch
from PIL import Image, ImageDraw

from mmstitch.models.checkpoint import Checkpoint
from tests.support.checkpoints import altered, with_tensors
from tests.support.pictures import as_file
from tests.support.processes import Process
from tests.support.vllm import START_SECONDS, user, vllm_server

pytestmark = pytest.mark.vllm

EDGE = 1024  # five tiles or fewer: the server's tower may have one core


@pytest.fixture(scope="module")
def server(smolvlm):
    flags = ["--enable-scale-out", "--enable-mm-embeds", "--served-model-name", "stock"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--api-key", "secret"]
    flags += ["--mm-processor-kwargs", json.dumps({"size": {"longest_edge": EDGE}})]
    with vllm_server(smolvlm, *flags) as server:
        yield server


@pytest.fixture
def original(smolvlm, tmp_path):
    """The checkpoint's folder. Copies of it are large, so they go when the test ends."""
    yield Checkpoint.open(smolvlm).file("model.safetensors").parent
    shutil.rmtree(tmp_path)


@pytest.fixture
def one_image(tmp_path):
    image = Image.new("RGB", (640, 300), "white")
    ImageDraw.Draw(image).circle((320, 150), 100, "red")
    body = {"messages": [user(as_file(image), "Describe it.")], "stream": True, "n": 2}
    (tmp_path / "requests.jsonl").write_text(json.dumps(body))
    return tmp_path / "requests.jsonl"


@pytest.fixture
def compare(services, server):
    """Starts a gateway, and returns the command's exit status and report."""

    def run(*arguments):
        with Process("compare", *arguments, MMSTITCH_VLLM_API_KEY="secret") as process:
            return process.popen.wait(START_SECONDS), json.loads(process.output)

    async def compare(model, *arguments, edge=EDGE, mode="transformers", samples=0):
        shared = {"image_options": {"longest_edge": str(edge)}}
        tokenizer = await services.tokenizer(model, tokenizer_mode=mode, **shared)
        encoder = await services.encoder(model, **shared)
        backend = {"backend_url": [server.url], "backend_api_key": "secret"}
        backend |= {"backend": "vllm", "backend_model": "stock"}
        peers = (tokenizer.address, [encoder.address])
        gateway = await services.gateway(model, *peers, **backend, **shared)
        flags = ("--gateway-url", gateway.url, "--vllm-url", server.url, "--json")
        flags += ("--max-tokens", 12, "--samples", samples)
        return await asyncio.to_thread(run, *flags, *arguments)

    return compare


def assert_blames(outcome, cause, flag):
    status, report = outcome
    assert (status, report["causes"]) == (1, {cause: 1}), report
    assert flag in report["differences"][0]["fix"]


async def test_the_probes_pass(compare, smolvlm):
    status, report = await compare(smolvlm, samples=1)
    counts = [report[name] for name in ("requests", "same_prompt_ids", "same_answers")]
    assert (status, counts) == (0, [9, 9, 9]), report
    assert report["largest_drift"] is not None
    assert report["first_token_ratio"] is not None


async def test_other_image_options(compare, smolvlm, one_image):
    assert_blames(await compare(smolvlm, one_image, edge=512), "image_options", "--image-options")


async def test_another_chat_template(compare, original, one_image, tmp_path):
    def reword(values):
        values["chat_template"] = values["chat_template"].replace("Assistant:", "Answer:")

    model = altered(original, tmp_path / "model", chat_template=reword)
    assert_blames(await compare(model, one_image), "chat_template", "--chat-template")


async def test_other_tower_weights(compare, original, one_image, tmp_path):
    def fine_tune(tensors):
        generator = torch.Generator().manual_seed(0)
        for name, weight in sorted(tensors.items()):
            if "vision_model.encoder" in name and weight.ndim == 2:
                weight += 0.05 * weight.std() * torch.randn(weight.shape, generator=generator)

    outcome = await compare(with_tensors(original, tmp_path / "model", fine_tune), one_image)
    assert_blames(outcome, "tower", "--revision")
    assert outcome[1]["same_prompt_ids"] == 1


@pytest.mark.parametrize(
    ("text", "mode", "cause", "flag"),
    [
        ("Steps:\n\n1. Open it.", "file", "tokenizer", "--tokenizer-mode transformers"),
        ("Say <end_of_utterance> now.", "transformers", "control_tokens", "--allowed-control-"),
    ],
)
async def test_other_tokens_for_the_same_text(compare, smolvlm, tmp_path, text, mode, cause, flag):
    (tmp_path / "text.jsonl").write_text(json.dumps({"messages": [user(text)]}))
    assert_blames(await compare(smolvlm, tmp_path / "text.jsonl", mode=mode), cause, flag)
