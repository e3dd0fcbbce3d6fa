"""The client against a gateway that sends values and events from a later release."""

import grpc
import pytest

from mmstitch import AsyncClient, Chat, Image, Message, Video
from mmstitch.errors import IncompatibleError, UnsupportedError
from mmstitch.v1 import gateway_pb2 as pb
from mmstitch.v1 import gateway_pb2_grpc as rpc
from mmstitch.wire.results import report_to_proto
from tests.support.protos import NEWER_FIELD

NEW_VALUE = 99
SHA256 = "a" * 64
IMAGES = [Image(sha256=SHA256)]
REPORT = {"sha256": SHA256, "cache": NEW_VALUE, "pieces": 2}


class NewerGateway(rpc.GatewayServiceServicer):
    async def Generate(self, request, context):
        yield pb.GenerateResponse(delta={"text": "A cat.", "token_ids": [1, 2]})
        yield pb.GenerateResponse.FromString(NEWER_FIELD)
        yield pb.GenerateResponse(summary={"finish_reason": NEW_VALUE, "images": [REPORT]})

    async def Prepare(self, request, context):
        image = {"sha256": SHA256, "placements": [{"runs": [{"length": 2, "role": NEW_VALUE}]}]}
        yield pb.PrepareResponse(prompt={"token_ids": [7, 7], "images": [image]})
        yield pb.PrepareResponse.FromString(NEWER_FIELD)
        yield pb.PrepareResponse(header={"sha256": SHA256, "dtype": NEW_VALUE, "shape": [2, 3]})
        yield pb.PrepareResponse(chunk={"sha256": SHA256, "data": b"8 bits"})
        yield pb.PrepareResponse(summary={"images": [REPORT]})

    async def GetInfo(self, request, context):
        return pb.GatewayServiceGetInfoResponse(features=["something_new"])


@pytest.fixture
async def client():
    server = grpc.aio.server()
    rpc.add_GatewayServiceServicer_to_server(NewerGateway(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with AsyncClient(f"127.0.0.1:{port}") as client:
        yield client
    await server.stop(None)


async def test_an_answer_survives_a_new_finish_reason_cache_result_and_kind_of_event(client):
    answer = await client.generate("What?", IMAGES)
    assert answer.text == "A cat."
    assert answer.summary.finish_reason == "unknown"
    assert len([event async for event in client.stream("What?", IMAGES)]) == 2
    (report,) = answer.summary.images
    assert (report.cache, report.pieces) == ("unknown", 2)
    assert report_to_proto(report).cache == 0  # as a gateway would pass it on


async def test_an_embedding_of_a_new_dtype_keeps_its_bytes_and_is_never_read_as_another(client):
    prepared = await client.prepare("What?", IMAGES)
    ((_, run),) = prepared.prompt.runs
    assert (run.role, run.length) == ("unknown", 2)
    (embedding,) = prepared.embeddings
    assert (embedding.dtype, embedding.data) == ("unknown", b"8 bits")
    with pytest.raises(IncompatibleError, match="dtype is unknown"):
        embedding.numpy()


async def test_features_are_read_whatever_their_names(client):
    assert (await client.info()).features == ("something_new",)


async def test_a_chats_newer_field_goes_only_to_a_gateway_that_declares_it(client):
    with pytest.raises(UnsupportedError, match="'add_special_tokens'; upgrade it"):
        await client.prepare(Chat([Message("user", "What?")], add_special_tokens=True))


async def test_a_video_goes_only_to_a_gateway_that_lists_the_feature(client):
    video = Video(sha256=SHA256)
    for call in (client.generate("What?", videos=[video]), client.warm(video)):
        with pytest.raises(UnsupportedError, match="lacks the feature 'video'"):
            await call
