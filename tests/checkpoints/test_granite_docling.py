"""A real fine-tune, as it is on the hub, on the local backend."""

import pytest

from mmstitch import Sampling
from tests.support import docling

pytestmark = pytest.mark.real_sizes


async def test_it_converts_a_page_to_transformers_text(services):
    client = (await services.gateway(docling.require_model())).client
    sampling = Sampling(docling.MAX_TOKENS, temperature=0, skip_special_tokens=False)
    answer = await client.generate(docling.INSTRUCTION, [docling.page()], sampling)
    prompt = await client.tokenize(docling.INSTRUCTION, [docling.page()])
    assert (prompt.token_ids, answer.token_ids, answer.text) == docling.expected()
    for words in (docling.TITLE, *docling.LINES, *docling.TABLE[-1]):
        assert words in answer.text
