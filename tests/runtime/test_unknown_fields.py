"""A service refuses a request field that it does not know. protobuf would drop it in silence."""

from hashlib import sha256

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from mmstitch.v1 import encoder_pb2, gateway_pb2, tokenizer_pb2
from tests.support.pictures import png
from tests.support.protos import NEWER_FIELD, released_files

FILES = [tokenizer_pb2.DESCRIPTOR, encoder_pb2.DESCRIPTOR, gateway_pb2.DESCRIPTOR]
REFUSAL = "which is unknown to mmstitch"
LARGEST_ONEOF = 3


def methods_of(files):
    for file in files:
        for service in file.services_by_name.values():
            yield from service.methods


def is_map(field):
    return bool(field.message_type) and field.message_type.GetOptions().map_entry


def fill(message, choice):
    """Set every field, and the `choice`th of each oneof. Yields each message, inner ones too."""
    yield message
    for field in message.DESCRIPTOR.fields:
        oneof = field.containing_oneof
        if oneof and field != oneof.fields[choice % len(oneof.fields)]:
            continue
        held = getattr(message, field.name)
        value = {FieldDescriptor.TYPE_STRING: "a", FieldDescriptor.TYPE_BYTES: b"a"}.get(
            field.type, 1
        )
        if is_map(field):
            held["a"] = "a"
        elif field.message_type and field.is_repeated:
            for inner_choice in range(LARGEST_ONEOF):
                yield from fill(held.add(), inner_choice)
        elif field.message_type:
            yield from fill(held, choice)
        elif field.is_repeated:
            held.append(value)
        else:
            setattr(message, field.name, value)


def full_requests(method):
    """Requests that together use every field of the method's input, each with its messages."""
    for choice in range(LARGEST_ONEOF):
        request = GetMessageClass(method.input_type)()
        yield request, list(fill(request, choice))


@pytest.fixture
async def send(services, tiny):
    """Sends messages to a method of any service. Returns the call's status code and details."""
    tokenizer = await services.tokenizer(tiny)
    encoder = await services.encoder(tiny)
    gateway = await services.gateway(tiny, tokenizer.address, [encoder.address], backend="none")
    peers = {"TokenizerService": tokenizer, "EncoderService": encoder, "GatewayService": gateway}
    channels = {}
    for name, peer in peers.items():
        channel = grpc.aio.insecure_channel(peer.address, [("grpc.enable_http_proxy", 0)])
        channels[name] = await services.enter_async_context(channel)

    async def send(method, *messages):
        service = method.containing_service
        path = f"/{service.full_name}/{method.name}"
        if len(messages) == 1:
            call = channels[service.name].unary_stream(path)(messages[0])
        else:
            call = channels[service.name].stream_stream(path)(iter(messages))
        try:
            async for _ in call:
                pass
        except grpc.aio.AioRpcError as error:
            return error.code(), error.details()
        return grpc.StatusCode.OK, ""

    return send


async def test_an_unknown_field_is_refused_wherever_it_stands_except_in_get_info(send):
    checked = set()
    for method in methods_of(FILES):
        for request, messages in full_requests(method):
            for message in messages:
                name = message.DESCRIPTOR.full_name
                if (method.full_name, name) in checked:
                    continue
                checked.add((method.full_name, name))
                message.MergeFromString(NEWER_FIELD)
                code, details = await send(method, request.SerializeToString())
                request.DiscardUnknownFields()
                if method.name == "GetInfo":
                    assert code == grpc.StatusCode.OK
                else:
                    assert code == grpc.StatusCode.INVALID_ARGUMENT
                    assert f"field 1000 of {name}, {REFUSAL}" in details
    assert ("mmstitch.v1.GatewayService.Generate", "mmstitch.v1.ContentPart") in checked


async def test_no_field_of_a_released_request_is_unknown(send):
    """The values are nonsense, so most are refused for other reasons."""
    methods = list(methods_of(released_files()))
    assert methods
    for method in methods:
        for request, _ in full_requests(method):
            code, details = await send(method, request.SerializeToString())
            assert code != grpc.StatusCode.UNIMPLEMENTED or "backend" in details
            assert REFUSAL not in details


async def test_the_message_with_the_upload_is_checked_too(send):
    method = encoder_pb2.DESCRIPTOR.services_by_name["EncoderService"].methods_by_name[
        "GetOrEncode"
    ]
    file = png(20, 9)
    first = encoder_pb2.GetOrEncodeRequest(
        image={"sha256": sha256(file).hexdigest()}, file_bytes=len(file)
    )
    second = encoder_pb2.GetOrEncodeRequest(image={"data": file})
    messages = [first.SerializeToString(), second.SerializeToString()]
    _, details = await send(method, messages[0], messages[1] + NEWER_FIELD)
    assert REFUSAL in details
    assert await send(method, *messages) == (grpc.StatusCode.OK, "")


def test_requests_hold_nothing_that_the_check_cannot_see():
    """It passes an unknown enum value, and skips maps. Extend it before a request needs either."""

    def unchecked(message_type):
        for field in message_type.fields:
            if field.enum_type:
                yield field.full_name
            elif is_map(field):
                value = field.message_type.fields_by_name["value"]
                if value.message_type or value.enum_type:
                    yield field.full_name
            elif field.message_type:
                yield from unchecked(field.message_type)

    assert [name for method in methods_of(FILES) for name in unchecked(method.input_type)] == []
