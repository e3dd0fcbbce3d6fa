"""Checks a request's size limits on its bytes, before protobuf parses it.

Parsed, a request of many small fields takes some 40 times its size in memory, so the limits must
apply first. The scanner is written by hand because protobuf has no public way to do that: it parses
a whole message or nothing, copies each image as it goes, and cannot stop after so many fields.
Its own varint reader is in a private module. The scanner only measures; protobuf does the parsing.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from mmstitch.errors import InvalidRequestError
from mmstitch.media.intake import check_limit
from mmstitch.runtime.rpc.unknown_fields import unknown_field_error
from mmstitch.v1.image_pb2 import Image
from mmstitch.v1.video_pb2 import Video

# protobuf's wire types. A tag is a varint: the field's number times 8, plus its wire type.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10

# A scan of more fields would itself hold up the service. What is not scanned counts as prompt.
_MAX_REQUEST_FIELDS = 2**16
_MAX_MEDIA_FIELDS = 16
# Ample for all that is beside the file: tags, a hash, and an image's size or a video's plan.
_OVERHEAD_BYTES = {Image.DESCRIPTOR: 256, Video.DESCRIPTOR: 4096}

_NOT_PROTOBUF = "the request is not a protobuf message"


class _WireField(NamedTuple):
    """One field of a serialized message."""

    descriptor: FieldDescriptor
    size: int  # with its tag and length
    value: memoryview


def check_sizes(
    data: bytes, request_type: Descriptor, max_images: int, max_prompt_bytes: int
) -> None:
    """Refuse a request that would be costly to parse. All but its media counts as the prompt."""
    if len(data) <= max_prompt_bytes:
        return
    fields = islice(_scan(memoryview(data), request_type), _MAX_REQUEST_FIELDS)
    media = [field for field in fields if field.descriptor.message_type in _OVERHEAD_BYTES]
    check_limit(len(media), "images", max_images, "--max-request-images")
    prompt_bytes = len(data) - sum(map(_media_bytes, media))
    check_limit(prompt_bytes, "bytes of prompt", max_prompt_bytes, "--max-prompt-bytes")


def _media_bytes(media: _WireField) -> int:
    """What does not count as prompt in an image or a video: its file, and a little for the rest.

    Counting the whole message would let a flood of small fields inside it reach the parser.
    """
    message_type = media.descriptor.message_type
    assert message_type is not None
    fields = islice(_scan(media.value, message_type), _MAX_MEDIA_FIELDS)
    file_bytes = sum(field.size for field in fields if field.descriptor.name == "data")
    return min(media.size, file_bytes + _OVERHEAD_BYTES[message_type])


def _scan(data: memoryview, message_type: Descriptor) -> Iterator[_WireField]:
    """A message's own fields, without looking inside them or copying them."""
    known_fields = dict(message_type.fields_by_number)
    start = 0
    while start < len(data):
        tag, value_start = _read_varint(data, start)
        number, wire_type = divmod(tag, 8)
        if wire_type == _VARINT:
            _, end = _read_varint(data, value_start)
        elif wire_type == _LENGTH_DELIMITED:
            length, value_start = _read_varint(data, value_start)
            end = value_start + length
        elif wire_type in _FIXED_BYTES:
            end = value_start + _FIXED_BYTES[wire_type]
        else:
            raise InvalidRequestError(_NOT_PROTOBUF)
        if end > len(data) or not 0 < number < 2**29:
            raise InvalidRequestError(_NOT_PROTOBUF)
        # Otherwise a large new field, such as a new medium, would be reported as too long a prompt.
        if number not in known_fields:
            raise unknown_field_error(message_type.full_name, number)
        yield _WireField(known_fields[number], end - start, data[value_start:end])
        start = end


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """Its value, and the position after it."""
    if start < len(data) and data[start] < 0x80:  # most are one byte
        return data[start], start + 1
    value = 0
    for index, byte in enumerate(data[start : start + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise InvalidRequestError(_NOT_PROTOBUF)
