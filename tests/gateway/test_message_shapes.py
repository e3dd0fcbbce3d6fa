"""Messages as they are really written give the prompt of their clean form."""

import json
import random

import pytest

from tests.support.message_shapes import IMAGE, SHAPES, WHAT, after_call, asking, with_harmless_keys
from tests.support.stand_in import StandIn


@pytest.fixture
async def prompt_of(services, tiny):
    server = await services.enter_async_context(StandIn(tiny).running())
    gateway = await services.gateway(tiny, backend="vllm", backend_url=[server.url])

    async def prompt_of(messages):
        body = json.dumps({"messages": messages})
        response = await gateway.http.post("/v1/chat/completions", content=body)
        assert response.status_code == 200, response.text
        return server.generated[-1]["token_ids"]

    return prompt_of


@pytest.mark.parametrize("shape", SHAPES)
async def test_it_gives_the_prompt_of_its_clean_form(prompt_of, shape):
    written, clean = SHAPES[shape]
    assert await prompt_of(written) == await prompt_of(clean)


async def test_harmless_keys_at_any_level_change_nothing(prompt_of):
    choose = random.Random(0)
    clean = [*after_call('{"a": 1}'), *asking(IMAGE, WHAT)]
    expected = await prompt_of(clean)
    assert expected != await prompt_of([*after_call("{}"), *asking(IMAGE, WHAT)])
    for _ in range(30):
        assert await prompt_of(with_harmless_keys(clean, choose)) == expected
