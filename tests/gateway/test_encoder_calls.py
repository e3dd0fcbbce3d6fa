"""What an image costs between the gateway and its encoder, and how a failed call is reported."""

import asyncio
import random
from collections import Counter

import pytest

from mmstitch import errors
from mmstitch.runtime.admission import Admission
from mmstitch.runtime.rpc import interceptor
from mmstitch.runtime.rpc.channels import open_channel, translate_rpc_errors
from mmstitch.runtime.rpc.streams import RequestWriter
from mmstitch.v1 import encoder_pb2, encoder_pb2_grpc
from mmstitch_encoder import servicer as encoder_servicer
from mmstitch_gateway.peers.encoder import EncoderPeer
from mmstitch_gateway.replicas.replica import ReplicaDiedError
from tests.support.fleet import Processes
from tests.support.pictures import png, sha256
from tests.support.reference import FLOAT32_PARITY, relative_error
from tests.support.relay import relay
from tests.support.services import eventually, open_model
from tests.support.vllm import user

IMAGE = png(90, 40)
LARGE_FILE = random.Random(0).randbytes(4 * 2**20)  # no test lets it get as far as a decoder


@pytest.fixture
def calls(monkeypatch):
    """The methods that encoders in this process are called with, except GetInfo."""
    methods, admit = [], Admission.admit

    def recording(self, method, *rest):
        if self.component == "encoder":
            methods.append(method)
        return admit(self, method, *rest)

    monkeypatch.setattr(Admission, "admit", recording)
    return methods


@pytest.fixture
def uploads(monkeypatch):
    """Gains an item whenever a message with IMAGE's bytes reaches an encoder in this process."""
    messages, check_sizes = [], interceptor.check_sizes

    def recording(data, message_type, *limits):
        if message_type.file.name.endswith("encoder.proto") and IMAGE in data:
            messages.append(message_type.name)
        return check_sizes(data, message_type, *limits)

    monkeypatch.setattr(interceptor, "check_sizes", recording)
    return messages


@pytest.fixture
def connect(services, tiny):
    identity = open_model(tiny).identity

    async def connect(address):
        peer = EncoderPeer(address, open_channel(address), identity)
        services.push_async_callback(peer.close)
        await peer.check()
        return peer

    return connect


async def outcomes(peer, file, count):
    """How often each error ends `count` simultaneous calls for a file that is not cached."""
    file_hash = sha256(file)
    calls = (peer.get_embedding("", file_hash, file) for _ in range(count))
    kinds = map(type, await asyncio.gather(*calls, return_exceptions=True))
    return Counter(errors.UnavailableError if kind is ReplicaDiedError else kind for kind in kinds)


async def test_a_new_image_costs_one_call_and_one_redis_miss_and_a_cached_one_no_upload(
    services, tiny, redis_server, calls, uploads
):
    encoder = await services.encoder(tiny, redis_url=redis_server.url, tile_ttl_seconds=0)
    gateway = await services.gateway(tiny, encoders=[encoder.address])

    async def source():
        body = {"messages": [user(IMAGE, "What?")], "max_tokens": 1}
        reply = await gateway.http.post("/v1/chat/completions", json=body)
        return reply.json()["mmstitch"]["images"][0]["cache"]

    assert (await source(), calls, len(uploads)) == ("miss", ["GetOrEncode"], 1)
    assert (await source(), calls, len(uploads)) == ("memory", ["GetOrEncode"] * 2, 1)
    commands = redis_server.client.info("commandstats")
    assert commands["cmdstat_hmget"]["calls"] == commands["cmdstat_hlen"]["calls"] == 1


async def test_an_encoder_without_get_or_encode_is_asked_by_hash_and_then_with_the_file(
    services, tiny, redis_server, reference, connect, calls, uploads, monkeypatch
):
    monkeypatch.delattr(encoder_servicer.EncoderServicer, "GetOrEncode")
    monkeypatch.setattr(encoder_servicer, "GET_OR_ENCODE", "a feature that we do not know")
    peer = await connect((await services.encoder(tiny, redis_url=redis_server.url)).address)
    for source in ("miss", "memory"):
        embedding, report = await peer.get_embedding("", sha256(IMAGE), IMAGE)
        assert report.cache == source
        assert relative_error(embedding.numpy(), reference.embedding(IMAGE)) < FLOAT32_PARITY
    assert (calls, len(uploads)) == (["Encode"] * 3, 1)

    other = png(30, 70)
    with pytest.raises(errors.UnknownImageError):
        await peer.get_reference("", sha256(other), None, allow_direct=True)
    stored, _ = await peer.get_reference("", sha256(other), other, allow_direct=True)
    assert stored.direct is None
    assert redis_server.client.exists(stored.cache_key)


async def test_a_file_is_not_cached_under_the_hash_of_another(services, tiny, connect):
    peer = await connect((await services.encoder(tiny)).address)
    with pytest.raises(errors.InvalidImageError):
        await peer.get_embedding("", sha256(IMAGE), png(30, 70))
    with pytest.raises(errors.UnknownImageError):
        await peer.get_embedding("", sha256(IMAGE), None)


async def test_a_call_that_is_refused_before_it_is_read_is_always_an_overload(
    services, tiny, tower, connect
):
    peer = await connect((await services.encoder(tiny, max_open_requests=1)).address)
    with tower.held():
        holder = asyncio.create_task(peer.get_embedding("", sha256(IMAGE), IMAGE))
        await eventually(lambda: tower.batches)
        for count in [1, 8, 64] * 10:
            assert await outcomes(peer, IMAGE, count) == {errors.OverloadedError: count}
    await holder


async def test_a_write_after_a_refusal_raises_the_refusal(services, tiny, tower, connect):
    encoder = await services.encoder(tiny, max_open_requests=1)
    peer = await connect(encoder.address)
    with tower.held():
        holder = asyncio.create_task(peer.get_embedding("", sha256(IMAGE), IMAGE))
        await eventually(lambda: tower.batches)
        async with open_channel(encoder.address) as channel:
            call = encoder_pb2_grpc.EncoderServiceStub(channel).GetOrEncode()
            requests = RequestWriter(call)
            await call.code()
            with (
                pytest.raises(errors.OverloadedError, match="--max-open-requests"),
                translate_rpc_errors("it"),
            ):
                await requests.write(encoder_pb2.GetOrEncodeRequest())
    await holder


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"max_request_bytes": 2**20}, errors.LimitExceededError),
        ({"max_open_requests": 1}, errors.InvalidImageError),
    ],
)
async def test_a_call_that_ends_during_its_upload_keeps_its_cause(
    services, tiny, connect, settings, error
):
    peer = await connect((await services.encoder(tiny, **settings)).address)
    for _ in range(5):
        seen = await outcomes(peer, LARGE_FILE, 4)
        assert {error} <= seen.keys() <= {error, errors.OverloadedError}


async def test_a_connection_that_is_cut_during_uploads_is_always_an_unavailable_encoder(
    services, tiny, connect
):
    encoder, choose = await services.encoder(tiny), random.Random(0)
    limit = 0

    async def cut(count):
        if count > limit:
            raise ConnectionError

    async with relay(encoder.port, cut) as port:
        for _ in range(20):
            limit = choose.randrange(2000, len(LARGE_FILE) // 2)
            peer = await connect(f"127.0.0.1:{port}")
            assert await outcomes(peer, LARGE_FILE, 8) == {errors.UnavailableError: 8}
            await peer.close()


async def test_an_encoder_that_is_killed_among_calls_is_unavailable(tiny, connect):
    with Processes() as start:
        encoder = start.serve("encoder", tiny, "--max-open-requests", 2).ready()
        peer, seen = await connect(encoder.address), Counter()

        async def call_until_it_is_gone():
            while errors.UnavailableError not in seen:
                seen.update(await outcomes(peer, LARGE_FILE, 4))

        callers = asyncio.gather(*(call_until_it_is_gone() for _ in range(4)))
        await eventually(lambda: seen.total() > 300 and errors.InvalidImageError in seen)
        encoder.popen.kill()
        await callers
    assert seen.keys() == {
        errors.InvalidImageError,
        errors.OverloadedError,
        errors.UnavailableError,
    }
