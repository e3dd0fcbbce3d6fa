import ssl

import httpx
import pytest

from mmstitch import AsyncClient, Tls, errors
from mmstitch.runtime.rpc.channels import open_channel, translate_rpc_errors
from mmstitch.settings import GatewaySettings
from mmstitch.v1 import encoder_pb2, encoder_pb2_grpc
from mmstitch_gateway.app import running
from tests.support.certificates import issue
from tests.support.pictures import png
from tests.support.processes import free_ports
from tests.support.services import eventually


@pytest.fixture
def ours(tmp_path):
    return issue(tmp_path / "ours", "localhost")  # a name, though peers are dialled by address


def mutual(files):
    return {"tls_cert": files.cert, "tls_key": files.key, "tls_client_ca": files.ca}


async def test_a_request_goes_through_with_mutual_tls_on_every_hop(services, tiny, ours, reference):
    tokenizer = await services.tokenizer(tiny, **mutual(ours))
    encoder = await services.encoder(tiny, **mutual(ours))
    monitor = free_ports()
    peers = {"peer_tls_ca": str(ours.ca), "peer_tls_cert": ours.cert, "peer_tls_key": ours.key}
    gateway = await services.gateway(
        tiny,
        f"localhost:{tokenizer.port}",
        [f"localhost:{encoder.port}"],
        ready=False,
        monitor_port=monitor,
        **mutual(ours) | peers,
    )

    async def is_ready():
        return (await gateway.http.get(f"http://127.0.0.1:{monitor}/readyz")).is_success

    await eventually(is_ready)
    tls, image = Tls(ours.ca, ours.cert, ours.key), png(90, 40)
    async with AsyncClient(f"localhost:{gateway.port}", tls=tls) as client:
        prepared = await client.prepare("What?", [image])
    assert prepared.prompt.token_ids == reference.token_ids("What?", [image])

    url = f"https://localhost:{gateway.port - 1}/v1/models"
    context = ssl.create_default_context(cafile=ours.ca)
    async with httpx.AsyncClient(verify=context, trust_env=False) as http:
        for refused in (url, url.replace("https", "http")):
            with pytest.raises((httpx.TransportError, ssl.SSLError)):
                await http.get(refused)
        context.load_cert_chain(ours.cert, ours.key)
        assert (await http.get(url)).is_success


async def test_a_service_refuses_strangers_and_is_refused_under_another_name(
    services, tiny, ours, tmp_path
):
    encoder, other = await services.encoder(tiny, **mutual(ours)), issue(tmp_path, "localhost")

    async def ask(tls, host="localhost"):
        async with open_channel(encoder.address, tls, f"{host}:{encoder.port}") as channel:
            with translate_rpc_errors("it"):
                stub = encoder_pb2_grpc.EncoderServiceStub(channel)
                return await stub.GetInfo(encoder_pb2.EncoderServiceGetInfoRequest())

    good = Tls(ours.ca, ours.cert, ours.key)
    assert (await ask(good)).fingerprint
    strangers = [None, Tls(ours.ca), Tls(ours.ca, other.cert, other.key)]
    for call in [*map(ask, strangers), ask(Tls(other.ca, ours.cert, ours.key)), ask(good, "other")]:
        with pytest.raises(errors.UnavailableError):
            await call


async def test_files_that_cannot_work_end_the_start_by_name(tiny, ours, tmp_path):
    other = issue(tmp_path, "localhost")
    for settings, cause in [
        ({"tls_cert": ours.cert}, "with its key"),
        ({"tls_client_ca": ours.ca}, "needs --tls-cert"),
        ({"tls_cert": ours.cert, "tls_key": other.key}, "cannot use .*tls.crt"),
        ({"peer_tls_ca": str(tmp_path / "absent")}, "cannot use .*absent"),
    ]:
        needed = {"port": free_ports(2), "tokenizer": "127.0.0.1:1", "encoder": "127.0.0.1:1"}
        with pytest.raises(errors.SetupError, match=cause):
            async with running(
                GatewaySettings.load(model=str(tiny), backend="none", **needed, **settings)
            ):
                pass
