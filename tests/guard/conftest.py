import pytest

from mmstitch import AsyncClient


@pytest.fixture
def tenants(services):
    """Gives clients with the keys key-a and key-b."""

    async def connect(gateway):
        clients = (AsyncClient(gateway.address, api_key=f"key-{name}") for name in "ab")
        return [await services.enter_async_context(client) for client in clients]

    return connect
