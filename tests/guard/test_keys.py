import asyncio

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from mmstitch import AsyncClient, Image, errors
from mmstitch.runtime.rpc.channels import open_channel
from mmstitch.settings import AccessSettings
from mmstitch.v1 import gateway_pb2
from mmstitch_gateway.frontends.api_keys import ApiKeys
from tests.support.pictures import png, sha256
from tests.support.processes import run
from tests.support.vllm import user

IMAGE = png(90, 40)
BY_HASH = Image(sha256=sha256(IMAGE))


@pytest.fixture
async def gateway(services, tiny, redis_server):
    encoder = await services.encoder(tiny, redis_url=redis_server.url)
    keys = {"api_keys": "red:r1,red:r2,blü:b=:b", "admin_keys": "root"}
    gateway = await services.gateway(tiny, None, [encoder.address], **keys)

    def client(key, **options):
        made = AsyncClient(gateway.address, api_key=key, **options)
        services.push_async_callback(made.close)
        return made

    def post(key, part=IMAGE):
        body = {"messages": [user("What?")], "max_tokens": 1}
        body["messages"][0]["content"] += user(part)["content"] if part is IMAGE else [part]
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return gateway.http.post("/v1/chat/completions", json=body, headers=headers)

    gateway.with_key, gateway.post = client, post
    return gateway


async def test_every_method_and_route_wants_a_key_but_health(gateway):
    async with open_channel(gateway.address) as channel:
        for method in gateway_pb2.DESCRIPTOR.services_by_name["GatewayService"].methods:
            call = channel.unary_stream(f"/mmstitch.v1.GatewayService/{method.name}")
            for metadata in ([], [("authorization", "Bearer r")], [("authorization", "r1")]):
                assert await call(b"", metadata=metadata).code() is grpc.StatusCode.UNAUTHENTICATED
        await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    for key in (None, "r", "r11"):
        response = await gateway.post(key)
        assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    for path, status in {"/v1/models": 401, "/healthz": 200, "/metrics": 200}.items():
        assert (await gateway.http.get(path)).status_code == status


async def test_a_tenant_can_neither_name_nor_sense_anothers_image_or_tiles(gateway):
    (first,) = (await gateway.post("r1")).json()["mmstitch"]["images"]
    assert (await gateway.with_key("r2").prepare("What?", [BY_HASH])).images[0].cache == "memory"

    blue = gateway.with_key("b=:b")
    for call in (blue.tokenize("?", [BY_HASH]), blue.prepare("?", [BY_HASH]), blue.warm(BY_HASH)):
        with pytest.raises(errors.UnknownImageError):
            await call
    named = {"type": "image_url", "image_url": f"sha256:{BY_HASH.sha256}"}
    assert (await gateway.post("b=:b", named)).json()["error"]["code"] == "unknown_image"
    (report,) = (await blue.prepare("What?", [IMAGE])).images
    assert (report.cache, report.pieces_encoded) == ("miss", first["pieces_encoded"])


async def test_administration_and_other_namespaces_need_an_admin_key(gateway):
    red, intruder = gateway.with_key("r1"), gateway.with_key("r1", namespace="blü")
    await asyncio.gather(red.warm(IMAGE), gateway.with_key("b=:b").warm(IMAGE))
    for call in (
        red.lookup([IMAGE]),
        red.evict([IMAGE]),
        red.cache_stats(),
        red.warm(IMAGE, allow_eviction=True),
        intruder.prepare("What?", [BY_HASH]),
    ):
        with pytest.raises(errors.PermissionDeniedError, match="admin key"):
            await call
    assert not (await gateway.with_key("root").evict([IMAGE])).removed
    assert (await gateway.with_key("root", namespace="blü").evict([IMAGE])).removed
    assert (await gateway.with_key("root", namespace="red").lookup([IMAGE]))[0].in_redis


async def test_the_commands_take_a_key_and_any_key_may_warm(gateway, tmp_path):
    (tmp_path / "a.png").write_bytes(IMAGE)
    warm = ("warm", "--gateway", gateway.address, tmp_path)
    refused, warmed = await asyncio.gather(
        asyncio.to_thread(run, *warm), asyncio.to_thread(run, *warm, MMSTITCH_API_KEY="r1\n")
    )
    assert (refused.returncode, "send an API key" in refused.stderr) == (1, True)
    assert warmed.stdout.startswith("1 encoded")


def test_without_keys_nobody_chooses_a_namespace():
    keys = ApiKeys(AccessSettings(namespace="ours"))
    assert keys.authenticate({"authorization": "Bearer unused"}).namespace == "ours"
    with pytest.raises(errors.PermissionDeniedError):
        keys.authenticate({"x-mmstitch-namespace": "theirs"})


@pytest.mark.parametrize(
    "saved",
    ["a:1,b:2", "\ufeffa:1\r\n\r\nb : 2\r\n", " a:1 ,\nb:2,", "# owner: ops, 2\na:1\n #c:2\nb:2"],
)
def test_keys_may_come_from_a_file_as_people_save_it(saved):
    keys = ApiKeys(AccessSettings(api_keys=saved))
    found = [keys.authenticate({"authorization": f"bearer  {key}"}).namespace for key in "12"]
    assert found == ["a", "b"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"api_keys": "a:1,secret"}, "entry 2 of --api-keys is not NAMESPACE:KEY"),
        ({"api_keys": "a:secret b:2"}, "a key with a space"),
        ({"api_keys": "a:secret", "admin_keys": "secret"}, "entry 1 of --admin-keys repeats"),
        ({"api_keys": "\n"}, "holds no key"),
        ({"api_keys": '"a:secret,b:2"'}, "without quotes"),
    ],
)
def test_a_doubtful_list_is_refused_without_quoting_it(settings, cause):
    with pytest.raises(errors.SetupError, match=cause) as raised:
        ApiKeys(AccessSettings(**settings))
    assert "secret" not in str(raised.value)
