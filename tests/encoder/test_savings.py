"""The tower and decode seconds that an encoder counts as saved.

No test depends on how long anything takes: each compares two readings of the same measurement.
"""

import asyncio
import json
from contextlib import contextmanager

import pytest
from PIL import Image
from prometheus_client import REGISTRY

from mmstitch import Video
from mmstitch.cache.entry import CorruptEntryError
from mmstitch.cache.header import header_from_json
from mmstitch.cache.keys import Key
from tests.support.clips import clip
from tests.support.pictures import as_file, picture, png, sha256
from tests.support.services import eventually
from tests.support.stand_in import StandIn, error
from tests.support.vllm import user

IMAGE = png(90, 40)
NOTHING = {"tower_seconds": 0, "decode_seconds": 0}


def reading():
    return {
        f"{stage}_seconds": REGISTRY.get_sample_value(
            "mmstitch_saved_seconds_total", {"stage": stage}
        )
        for stage in ("tower", "decode")
    }


def busy_seconds():
    return REGISTRY.get_sample_value("mmstitch_tower_busy_seconds_total")


@contextmanager
def saves(cost, times=1):
    before = reading()
    yield
    saved = {name: seconds - before[name] for name, seconds in reading().items()}
    assert saved == pytest.approx({name: times * seconds for name, seconds in cost.items()})


async def header_of(redis, file):
    (key,) = await eventually(lambda: redis.client.keys(f"*:{sha256(file)}"))
    return Key.parse(key.decode()), json.loads(redis.client.hget(key, "header"))


async def cost_of(redis, file):
    _, header = await header_of(redis, file)
    assert min(header["cost"].values()) > 0
    return header["cost"]


@pytest.fixture
def fleet(services, tiny, redis_server):
    """Starts a gateway with an encoder of its own. All share one Redis."""

    async def start(model=tiny, encoder=(), **settings):
        encoder = await services.encoder(model, redis_url=redis_server.url, **dict(encoder))
        settings = {"backend": "none"} | settings
        return await services.gateway(model, encoders=[encoder.address], **settings)

    return start


async def test_a_hit_saves_what_the_encode_took_on_any_replica_and_from_any_tier(
    fleet, redis_server, tmp_path
):
    first, second, third = [await fleet(encoder={"store_url": str(tmp_path)}) for _ in range(3)]
    with saves(NOTHING):
        await first.client.warm(IMAGE)
        await second.client.warm(IMAGE)
        await second.client.lookup([IMAGE])
        await second.client.tokenize("", [IMAGE])
    cost = await cost_of(redis_server, IMAGE)
    for gateway, tier in [(second, "redis"), (second, "memory"), (third, "store")]:
        with saves(cost):
            assert (await gateway.client.prepare("", [IMAGE, IMAGE])).images[0].tier == tier
        redis_server.client.flushall()


async def test_images_in_one_batch_share_its_time_and_a_repeat_saves_only_its_own_share(
    fleet, redis_server, tower
):
    gateway = await fleet()
    images = [png(30, 30, seed) for seed in range(4)]
    busy, before = busy_seconds(), reading()
    with tower.held():
        requests = [asyncio.create_task(gateway.client.prepare("", [image])) for image in images]
        await eventually(lambda: tower.images_queued == len(images))
        requests.append(asyncio.create_task(gateway.client.prepare("", images[:1])))
    await asyncio.gather(*requests)
    assert len(tower.batches) < len(images)
    costs = [await cost_of(redis_server, image) for image in images]
    assert sum(cost["tower_seconds"] for cost in costs) <= busy_seconds() - busy
    assert {name: reading()[name] - before[name] for name in before} == pytest.approx(costs[0])


async def test_a_new_image_saves_the_towers_time_for_its_known_tiles(fleet, redis_server):
    gateway = await fleet()
    screen = picture(96, 96)
    await gateway.client.prepare("", [as_file(screen)])
    screen.paste(Image.new("RGB", (4, 4)), (0, 0))
    edited, before = as_file(screen), reading()
    (report,) = (await gateway.client.prepare("", [edited])).images
    assert (report.pieces, report.pieces_encoded) == (10, 2)
    cost = await cost_of(redis_server, edited)
    saved = {name: reading()[name] - before[name] for name in before}
    assert saved == pytest.approx(NOTHING | {"tower_seconds": 0.8 * cost["tower_seconds"]})


async def test_a_hit_on_a_video_saves_what_its_encode_took(fleet, checkpoint, redis_server):
    gateway = await fleet(checkpoint("qwen2_vl"))
    file = clip(40)
    await gateway.client.warm(Video(file))
    with saves(await cost_of(redis_server, file)):
        await gateway.client.prepare("", videos=[file])


async def test_by_connector_a_request_saves_once_although_it_is_repeated_inline(
    fleet, services, tiny, redis_server
):
    server = await services.enter_async_context(StandIn(tiny, connector=True).running())
    gateway = await fleet(backend="vllm", backend_url=[server.url], backend_transport="connector")

    async def ask(image):
        body = {"messages": [user(image, "What?")]}
        assert (await gateway.http.post("/v1/chat/completions", json=body)).is_success

    await ask(IMAGE)
    cost = await cost_of(redis_server, IMAGE)
    with saves(cost):
        await ask(IMAGE)
    assert ["ec_transfer_params" in body for body in server.generated] == [True, True]

    server.answer = lambda body: [error(500, "lost")] if "ec_transfer_params" in body else ["An"]
    with saves(cost):
        await ask(IMAGE)
    with saves(NOTHING):  # its second attempt hits what its first has encoded
        await ask(png(90, 40, seed=1))
    assert len(server.generated) == 6


@pytest.mark.parametrize("seconds", [-1, float("inf"), float("nan"), "long"])
async def test_a_header_whose_cost_is_no_time_is_damaged(fleet, redis_server, seconds):
    await (await fleet()).client.warm(IMAGE)
    key, header = await header_of(redis_server, IMAGE)
    header["cost"]["tower_seconds"] = seconds
    with pytest.raises(CorruptEntryError):
        header_from_json(key, json.dumps(header).encode())
