"""The scanner reads bytes that protobuf wrote. tests/guard sends its refusals over sockets."""

import pytest
from google.protobuf.message import DecodeError

from mmstitch.errors import InvalidRequestError, LimitExceededError
from mmstitch.runtime.rpc.sizes import check_sizes
from mmstitch.v1.gateway_pb2 import GenerateRequest, WarmRequest
from tests.support.protos import NEWER_FIELD

MAX_IMAGES = 3
MAX_PROMPT_BYTES = 1000
UPLOAD = {"data": bytes(20_000), "sha256": "a" * 64, "size": {"width": 2**31, "height": 2**31}}


def check(data, request_type=GenerateRequest):
    check_sizes(data, request_type.DESCRIPTOR, MAX_IMAGES, MAX_PROMPT_BYTES)


@pytest.mark.parametrize("images", [[], [UPLOAD], [UPLOAD, {"sha256": "a" * 64}, UPLOAD]])
def test_the_prompt_limit_holds_to_the_byte_and_leaves_out_the_images(images):
    request = GenerateRequest(prompt={"text": "a" * 200}, sampling={"top_p": 0.5}, adapter="a")
    request.prompt.text += "a" * (MAX_PROMPT_BYTES - request.ByteSize())
    assert request.ByteSize() == MAX_PROMPT_BYTES
    request.MergeFrom(GenerateRequest(images=images))
    check(request.SerializeToString())
    request.prompt.text += "a"
    with pytest.raises(LimitExceededError, match="1001 bytes of prompt"):
        check(request.SerializeToString())


def test_a_single_image_field_is_left_out_too():
    check(WarmRequest(image=UPLOAD, allow_eviction=True).SerializeToString(), WarmRequest)


def test_images_are_counted():
    with pytest.raises(LimitExceededError, match="4 images"):
        check(GenerateRequest(images=[UPLOAD] * 4).SerializeToString())


def test_a_flood_of_fields_inside_an_image_counts_as_prompt():
    request = GenerateRequest(images=[UPLOAD])
    request.images[0].size.MergeFromString(NEWER_FIELD * 1000)
    with pytest.raises(LimitExceededError, match="--max-prompt-bytes"):
        check(request.SerializeToString())


def test_a_large_unknown_field_is_reported_as_unknown_and_not_as_a_long_prompt():
    as_field_15 = b"\x7a" + GenerateRequest(images=[UPLOAD]).SerializeToString()[1:]
    with pytest.raises(InvalidRequestError, match=r"field 15 of mmstitch\.v1\.GenerateRequest"):
        check(as_field_15)


@pytest.mark.parametrize("ending", [b"\x12", b"\x12\x05a", b"\x80", b"\xff" * 11, b"\0\0", b"\x0f"])
def test_bytes_that_protobuf_cannot_parse_are_refused(ending):
    data = GenerateRequest(images=[UPLOAD]).SerializeToString() + ending
    with pytest.raises(DecodeError):
        GenerateRequest.FromString(data)
    with pytest.raises(InvalidRequestError, match="not a protobuf message"):
        check(data)
