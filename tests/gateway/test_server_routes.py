"""What vLLM's server has beside its APIs: health checks, version and load, CORS and gzip."""

import asyncio
import gzip
import json

import pytest

import mmstitch
from mmstitch.errors import SetupError
from mmstitch.settings import AccessSettings
from tests.support.pictures import png
from tests.support.services import eventually
from tests.support.stand_in import StandIn
from tests.support.vllm import user

CHAT = "/v1/chat/completions"
KEY = {"Authorization": "Bearer key"}
BODY = json.dumps({"messages": [user(png(400, 400), "What?")]}).encode()
APP = "https://app.example"


@pytest.fixture
async def server(services, tiny):
    return await services.enter_async_context(StandIn(tiny).running())


@pytest.fixture
def start(services, tiny, server):
    async def start(**settings):
        return await services.gateway(tiny, backend="vllm", backend_url=[server.url], **settings)

    return start


async def test_the_health_checks_need_no_key_and_follow_readiness(start, server):
    gateway = await start(api_keys="a:key")

    async def statuses():
        calls = [("GET", "/health"), ("GET", "/ping"), ("POST", "/ping")]
        return {(await gateway.http.request(*call)).status_code for call in calls}

    assert await statuses() == {200}
    server.cards = []
    await eventually(gateway.is_unready)
    assert await statuses() == {503}


async def test_version_and_load_need_a_key(start, server):
    finish = asyncio.Event()
    server.answer = lambda _: [finish, "Late"]
    http = (await start(api_keys="a:key")).http
    assert [(await http.get(path)).status_code for path in ("/version", "/load")] == [401, 401]
    version = (await http.get("/version", headers=KEY)).json()
    assert version == {"version": "0.32.0", "mmstitch": mmstitch.__version__}
    waiting = asyncio.create_task(http.post(CHAT, content=BODY, headers=KEY))
    await eventually(lambda: server.generated)
    assert (await http.get("/load", headers=KEY)).json() == {"server_load": 1}
    finish.set()
    await waiting
    assert (await http.get("/load", headers=KEY)).json() == {"server_load": 0}


@pytest.mark.parametrize(("origins", "allowed"), [("", None), (APP, APP), ("https://b", None)])
async def test_a_browser_may_call_only_from_a_listed_origin(start, origins, allowed):
    http = (await start(api_keys="a:key", allowed_origins=origins)).http
    asks = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    preflight = await http.options(CHAT, headers={"Origin": APP} | asks)
    assert preflight.is_success == bool(allowed)
    for headers in ({}, KEY):  # a page must be able to read an error too
        response = await http.post(CHAT, content=BODY, headers={"Origin": APP} | headers)
        assert response.headers.get("access-control-allow-origin") == allowed


@pytest.mark.parametrize("typed", [APP, " HTTPS://App.Example/ ,", f'["{APP}"]'])
def test_an_origin_may_be_typed_as_for_vllm_or_copied_from_a_browser(typed):
    assert AccessSettings.load(allowed_origins=typed).allowed_origins == [APP]


@pytest.mark.parametrize("typed", ["app.example", f"{APP}/page", "[*]"])
def test_what_is_no_origin_stops_the_start(typed):
    with pytest.raises(SetupError, match="--allowed-origins"):
        AccessSettings.load(allowed_origins=typed)


async def test_a_body_in_gzip_gives_the_same_prompt_within_the_same_limit(start, server):
    http = (await start(max_request_bytes=len(BODY))).http

    def post(content, encoding="gzip"):
        return http.post(CHAT, content=content, headers={"Content-Encoding": encoding})

    await post(BODY, "identity")
    for packed in (gzip.compress(BODY), gzip.compress(BODY[:99]) + gzip.compress(BODY[99:])):
        assert (await post(packed)).status_code == 200
        assert server.generated[-1]["features"] == server.generated[0]["features"]
    assert (await post(gzip.compress(BODY + b" "))).status_code == 413
    for content, encoding, cause in [
        (gzip.compress(BODY)[:-9], "gzip", "cut short"),
        (BODY, "gzip", "damaged"),
        (BODY, "br", "only gzip"),
    ]:
        response = await post(content, encoding)
        assert (response.status_code, cause in response.text) == (400, True)
