"""The gateway and its peers: readiness, agreement on the model, owners and failover."""

import asyncio
import socket

import pytest

from mmstitch import errors
from mmstitch_gateway.replicas.ranking import rank
from tests.support.checkpoints import altered
from tests.support.pictures import png, sha256
from tests.support.processes import free_ports
from tests.support.services import eventually

WIDE = png(90, 40)


async def test_the_gateway_is_ready_only_while_its_peers_answer(tiny, services):
    port = free_ports()
    gateway = await services.gateway(
        tiny, encoders=[f"127.0.0.1:{port}"], ready=False, backend="none"
    )
    with pytest.raises(errors.UnavailableError, match="encoder"):
        await gateway.client.prepare("What?", [WIDE])
    assert not await gateway.is_ready()
    assert (await gateway.http.get("/healthz")).is_success

    async def has_the_tokenizers_count():
        return (await gateway.client.info()).model.worst_case.token_count

    await eventually(has_the_tokenizers_count)
    await services.encoder(tiny, port=port)
    await eventually(gateway.is_ready)
    assert (await gateway.client.prepare("What?", [WIDE])).embeddings


async def test_a_peer_with_other_image_options_is_refused_by_name(tiny, services):
    encoder = await services.encoder(tiny, image_options={"longest_edge": "64"})
    gateway = await services.gateway(tiny, encoders=[encoder.address], ready=False, backend="none")

    async def explained():
        return "'longest_edge': '64'" in (await gateway.http.get("/readyz")).text

    await eventually(explained)
    with pytest.raises(errors.IncompatibleError, match=r"encoder runs image options .*64.*96"):
        await gateway.client.prepare("What?", [WIDE])


async def test_a_tokenizer_of_another_model_is_refused(tiny, tmp_path, services):
    other = altered(tiny, tmp_path / "m", config=lambda c: c.update(scale_factor=4))
    tokenizer = await services.tokenizer(other)
    gateway = await services.gateway(tiny, tokenizer.address, ready=False, backend="none")
    with pytest.raises(errors.IncompatibleError, match=r"tokenizer runs .*config\.json"):
        await gateway.client.tokenize("What?")


async def test_each_image_has_one_owner_among_the_encoders_and_survives_its_loss(
    tiny, services, tower
):
    encoders = [await services.encoder(tiny) for _ in range(2)]
    addresses = [encoder.address for encoder in encoders]
    one, two = [
        await services.gateway(tiny, encoders=order, backend="none")
        for order in (addresses, addresses[::-1])
    ]
    images = [png(20, 4, seed) for seed in range(24)]

    async def sources(gateway):
        return {(await gateway.client.prepare("", [image])).images[0].cache for image in images}

    assert await sources(one) == {"miss"}
    assert await sources(two) == {"memory"}
    await encoders[0].stop()
    assert await sources(one) == {"miss", "memory"}


async def test_a_name_stands_for_all_its_addresses_as_they_come_and_go(tiny, services, monkeypatch):
    hosts, port, resolve = ["127.0.0.1"], free_ports(), socket.getaddrinfo

    def name_server(host, *arguments, **options):
        names = hosts if host == "encoders.test" else [host]
        return [found for name in names for found in resolve(name, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", name_server)
    await services.encoder(tiny, port=port)
    try:
        await services.encoder(tiny, port=port, host="127.0.0.2")
    except errors.SetupError:
        pytest.skip("this system has no second loopback address")
    client = (
        await services.gateway(tiny, encoders=[f"encoders.test:{port}"], backend="none")
    ).client
    images = [png(20, 4, seed) for seed in range(24)]

    async def sources_with(*now):
        hosts[:] = now

        async def noticed():
            return [r.address for r in await client.cache_stats()] == [f"{h}:{port}" for h in now]

        await eventually(noticed)
        return [(await client.prepare("", [image])).images[0].cache for image in images]

    assert set(await sources_with("127.0.0.1")) == {"miss"}
    moved = await sources_with("127.0.0.1", "127.0.0.2")
    assert set(moved) == {"miss", "memory"}
    # What the newcomer took over, it has; the rest is new to it.
    assert await sources_with("127.0.0.2") == ["memory" if m == "miss" else "miss" for m in moved]


async def test_a_full_owner_passes_a_live_request_on(tiny, services, tower):
    encoders = [(await services.encoder(tiny, max_queue_tokens=256)).address for _ in range(2)]
    client = (await services.gateway(tiny, encoders=encoders, backend="none")).client
    candidates = (png(20, 4, seed) for seed in range(99))
    owned = [image for image in candidates if rank(sha256(image), encoders)[0] == encoders[0]]
    with tower.held():
        tasks = []
        for image in owned[:2]:
            tasks.append(asyncio.create_task(client.prepare("", [image])))
            await eventually(lambda: len(tower.batches) == len(tasks))
        with pytest.raises(errors.OverloadedError):
            await client.prepare("", [owned[2]])
    await asyncio.gather(*tasks)
    assert [replica.encoder.misses for replica in await client.cache_stats()] == [1, 1]
