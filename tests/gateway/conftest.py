from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
import pytest_asyncio

from tests.support.services import Services
from tests.support.stand_in import StandIn


@pytest.fixture(scope="session")
def local(stack):
    """Clients of a gateway with the local backend."""
    url = f"http://127.0.0.1:{stack.port}"
    with (
        openai.OpenAI(base_url=stack.base_url, api_key="unused", max_retries=0) as of_openai,
        anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0) as of_anthropic,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as http,
    ):
        yield SimpleNamespace(openai=of_openai, anthropic=of_anthropic, http=http)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_gateway(tiny):
    async with Services() as services:
        server = await services.enter_async_context(StandIn(tiny).running())
        gateway = await services.gateway(
            tiny,
            backend="vllm",
            backend_url=[server.url],
            allow_request_image_options=True,
            max_generations=4,
        )
        gateway.server = server
        gateway.openai = await services.enter_async_context(
            openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0)
        )
        gateway.anthropic = await services.enter_async_context(
            anthropic.AsyncAnthropic(base_url=gateway.url, api_key="unused", max_retries=0)
        )

        async def prompt_of(route, body):
            response = await gateway.http.post(route, json=body)
            assert response.status_code == 200, response.text
            return server.generated[-1]["token_ids"]

        gateway.prompt_of = prompt_of
        yield gateway


@pytest.fixture
def before_vllm(shared_gateway):
    """A module's one gateway in front of a stand-in. Its tests must run in the module's loop."""
    server = shared_gateway.server
    settings = dict(vars(server))
    yield shared_gateway
    vars(server).update(settings)
