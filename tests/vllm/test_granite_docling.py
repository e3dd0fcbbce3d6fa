"""A real fine-tune, as it is on the hub, on a vLLM server that has no tower."""

import pytest

from tests.support import docling
from tests.support.vllm import user, with_connector

pytestmark = pytest.mark.vllm


@pytest.fixture(scope="module")
def server(plugin, redis):
    flags = ["--enable-mm-embeds", "--limit-mm-per-prompt", '{"image": 0}']
    flags += ["--max-model-len", "4096"]
    with with_connector(docling.require_model(), plugin, redis, *flags, pillow=False) as server:
        yield server


async def test_it_converts_a_page_to_transformers_text(in_front, server, transport):
    both = await in_front(server, docling.MODEL, transport)
    body = {"messages": [user(docling.page(), docling.INSTRUCTION)], "temperature": 0}
    body |= {"max_tokens": docling.MAX_TOKENS, "skip_special_tokens": False}
    reply = await both.ours(body | {"return_token_ids": True})
    (choice,) = reply["choices"]
    answer = reply["prompt_token_ids"], choice["token_ids"], choice["message"]["content"]
    assert answer == docling.expected()
