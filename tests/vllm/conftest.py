import uuid

import pytest

from tests.support import processes
from tests.support.vllm import Both


@pytest.fixture(scope="module")
def redis(redis_program):
    with processes.RedisServer(redis_program) as server:
        yield server


@pytest.fixture(params=["inline", "connector"])
def transport(request):
    return request.param


@pytest.fixture
def in_front(services, redis):
    """A gateway for a server. In its own namespace, it finds nothing in vLLM's caches."""

    async def start(server, model, transport, image_options=(), encoder=(), **settings):
        shared = {"image_options": dict(image_options)}
        tokenizer = await services.tokenizer(model, **shared)
        encoder = await services.encoder(model, redis_url=redis.url, **shared, **dict(encoder))
        gateway = await services.gateway(
            model,
            tokenizer.address,
            [encoder.address],
            backend="vllm",
            backend_url=[server.url],
            backend_transport=transport,
            **{"namespace": uuid.uuid4().hex} | shared | settings,
        )
        return Both(gateway, server)

    return start


@pytest.fixture(autouse=True)
def no_fallback(request, caplog):
    """A connector that never worked would pass every test, through the repeat inline."""
    yield
    repeats = [r for r in caplog.get_records("call") if "repeating a request" in r.message]
    assert bool(repeats) == bool(request.node.get_closest_marker("falls_back"))
